"""The public ways to divide images among tasks and clients."""

from c2prompt_jax.equations.partition import consecutive, dirichlet, even

__all__ = ["consecutive", "dirichlet", "even"]
