"""Methods that learn from clients without labels."""
