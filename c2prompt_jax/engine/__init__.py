"""Rounds, the client axis, devices, evaluation and checkpoints. Nothing here knows a method by name."""
