"""The public metrics."""

from c2prompt_jax.equations.detection import auroc, fpr95
from c2prompt_jax.equations.metrics import summarize

__all__ = ["auroc", "fpr95", "summarize"]
