"""The public merge of class distributions, and private names that earlier programs import from here."""

from c2prompt_jax.equations.distributions import Moments as Moments
from c2prompt_jax.equations.distributions import absorb as absorb
from c2prompt_jax.equations.distributions import combine as combine
from c2prompt_jax.equations.distributions import merge
from c2prompt_jax.equations.distributions import moments_of as moments_of
from c2prompt_jax.equations.distributions import usable_variance as usable_variance

__all__ = ["merge"]
