"""Sweeps, and the tables and figures of finished runs. It trains only through `run`."""
