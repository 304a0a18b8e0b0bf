"""Methods that tune the backbone's own weights."""
