"""The public losses."""

from c2prompt_jax.equations.losses import cross_entropy, distillation

__all__ = ["cross_entropy", "distillation"]
