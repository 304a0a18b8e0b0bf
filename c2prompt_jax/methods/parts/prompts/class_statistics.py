"""The global Gaussian of each class's frozen features, merged from the clients' own (Eqs. 4-5)."""

from typing import TYPE_CHECKING

import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, in_float64
from c2prompt_jax.equations import distributions
from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.feature_statistics import GatheredStatistics, unchanged
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


def no_moments(federation: Federation) -> Moments:
    rows = jnp.zeros((federation.class_count, federation.width))
    return Moments(rows, rows, jnp.zeros(federation.class_count))


def gather_moments(known: Moments, federation: Federation, now: Round, clients: Clients) -> Moments:
    """Adds the images of the clients that start a task to the moments [C, ...] of all real classes."""
    local = clients.sum("class statistics", _moments, who=now.joining, combine=distributions.combine, arriving=True)
    return distributions.absorb(known, local, federation.task_classes[now.task_ids])


def statistics_of(moments: Moments, scatter: Array | None = None) -> GatheredStatistics:
    """`scatter` [D, D] is about the class means."""
    means, _, images = in_float64(moments)
    sums = images[:, None] * means
    return GatheredStatistics(
        unchanged, sums, images, None if scatter is None else in_float64(scatter) + means.T @ sums
    )


def _moments(backbone: "Backbone", own: None, batch: Batch) -> Moments:
    return distributions.moments_of(batch.query, batch.membership)
