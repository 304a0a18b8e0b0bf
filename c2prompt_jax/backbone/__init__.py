"""The frozen vision transformer and its weight loaders."""
