"""The public metrics."""

from c2prompt_jax.equations.metrics import summarize

__all__ = ["summarize"]
