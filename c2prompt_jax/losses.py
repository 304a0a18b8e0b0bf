"""The public losses, and two private ones that earlier programs import from here."""

from c2prompt_jax.equations.losses import compensation as compensation
from c2prompt_jax.equations.losses import cross_entropy, distillation
from c2prompt_jax.equations.losses import distillation_weights as distillation_weights

__all__ = ["cross_entropy", "distillation"]
