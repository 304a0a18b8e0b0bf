"""Differential privacy under a trusted server. `docs/privacy.md` states the guarantee."""
