"""Checks that a rule or a method of your own would work in a run."""

from c2prompt_jax.testing.aggregator import check_aggregator, example_uploads
from c2prompt_jax.testing.method.check import check_method

__all__ = ["check_aggregator", "check_method", "example_uploads"]
