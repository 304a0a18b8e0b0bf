"""Methods that put a head on the frozen features."""
