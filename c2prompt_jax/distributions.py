"""The public merge of class distributions."""

from c2prompt_jax.equations.distributions import merge

__all__ = ["merge"]
