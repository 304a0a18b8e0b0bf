"""Readers of the public datasets that are downloaded by name."""
