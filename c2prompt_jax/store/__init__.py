"""Work directories, checkpoints and exports. No other code knows a stored format."""
