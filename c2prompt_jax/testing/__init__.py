"""Checks that a rule or a method of your own would work in a run."""

from c2prompt_jax.testing.aggregator import check_aggregator, example_uploads

__all__ = ["check_aggregator", "example_uploads"]
