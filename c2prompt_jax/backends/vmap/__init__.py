"""Simulated clients, mapped over the devices of one or several hosts."""
