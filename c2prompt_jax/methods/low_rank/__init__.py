"""Methods that add low-rank factors or adapters to the frozen backbone."""
