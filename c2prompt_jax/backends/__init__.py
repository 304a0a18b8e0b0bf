"""What answers a method's requests."""
