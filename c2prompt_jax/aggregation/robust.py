"""Rules that a few faulty clients cannot move far. Every active client counts the same, whatever it says it holds."""

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation.averaging import client_shares, for_everyone, weighted_mean
from c2prompt_jax.aggregation.built_in import built_in, stateless
from c2prompt_jax.aggregation.interface import Diagnostics, Rule, Uploads
from c2prompt_jax.base import schema
from c2prompt_jax.base.arrays import Array, PyTree, flatten_from, shares, where_rows
from c2prompt_jax.base.schema import Count, Index

_BelowHalf = Annotated[float, schema.Constraint(lambda share: 0 <= share < 0.5, "from 0 to below 0.5")]


@built_in
def median() -> Rule:
    """The median of each coordinate."""
    return _middle(lambda count: (count - 1) // 2)


@built_in
def trimmed_mean(share: _BelowHalf = 0.2) -> Rule:
    """The mean of each coordinate, without `share` of the clients at each end, rounded down."""
    return _middle(lambda count: jnp.minimum(jnp.floor(share * count + 1e-4), (count - 1) // 2))


@built_in
def krum(faulty: Index = 1, keep: Count = 1) -> Rule:
    """The mean of the `keep` uploads that are closest to their n - `faulty` - 2 neighbours (Blanchard et al., 2017).

    That guards against `faulty` clients if n > 2 `faulty` + 2. With fewer, one neighbour still counts.
    Uploads that tie are all kept.
    """

    def aggregate(uploads: Uploads, key: Array) -> tuple[PyTree, Diagnostics]:
        vectors, active = flatten_from(1, uploads.prompts), uploads.active
        distances = jax.lax.map(lambda own: jnp.square(vectors - own).sum(-1), vectors)
        others = active & ~jnp.eye(len(active), dtype=bool)
        nearest = jnp.sort(jnp.where(others, distances, jnp.inf), axis=1)
        counted = jnp.arange(len(active)) < jnp.maximum(active.sum() - faulty - 2, 1)
        scores = jnp.where(active, jnp.where(counted, nearest, 0).sum(1), jnp.inf)
        parts = client_shares(uploads, scores <= jnp.sort(scores)[min(keep, len(active)) - 1])
        return for_everyone(uploads, weighted_mean(parts, uploads.prompts)), {
            "weights": for_everyone(uploads, parts),
            "kept": parts > 0,
        }

    return stateless(aggregate, compares_uploads=True)


def _middle(trimmed_of: Callable[[Array], Array]) -> Rule:
    def aggregate(uploads: Uploads, key: Array) -> tuple[PyTree, Diagnostics]:
        count, ranks = uploads.active.sum(), jnp.arange(len(uploads.active))
        kept = (trimmed_of(count) <= ranks) & (ranks < count - trimmed_of(count))
        last = jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.inf), uploads.prompts)
        ordered = jax.tree.map(lambda leaf: jnp.sort(leaf, axis=0), where_rows(uploads.active, uploads.prompts, last))
        return for_everyone(uploads, weighted_mean(shares(kept * 1.0), ordered)), {}

    return stateless(aggregate, compares_uploads=True)
