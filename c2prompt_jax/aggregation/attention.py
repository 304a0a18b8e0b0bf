"""Rules that give each client, or each of its components, a mixture of its own."""

from numbers import Real
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from c2prompt_jax.aggregation.averaging import client_shares, mix
from c2prompt_jax.aggregation.built_in import built_in, stateless
from c2prompt_jax.aggregation.interface import Diagnostics, Rule, Uploads
from c2prompt_jax.base import schema
from c2prompt_jax.base.arrays import Array, PyTree, einsum, flatten_from, shares, unit
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import Count, Positive

Parts = Annotated[tuple[str, ...], schema.Constraint(bool, "at least one name")]


def class_aware_weights(histograms: ArrayLike, tau: float | Array, active: ArrayLike | None = None) -> Array:
    """Eq. 10 as printed: softmax(H Hᵀ / τ) by rows. Histograms [M, C] give weights [M, M].

    A row that `active` [M] marks False gives nothing to the others and keeps only itself.

    >>> class_aware_weights([[1, 0], [1, 0], [0, 1]], tau=0.001).tolist()
    [[0.5, 0.5, 0.0], [0.5, 0.5, 0.0], [0.0, 0.0, 1.0]]
    """
    if isinstance(tau, Real) and not float(tau) > 0:
        raise C2PromptError(f"tau must be above 0, but is {tau}.")
    rows = jnp.asarray(histograms) * 1.0
    taking_part = jnp.ones(len(rows), bool) if active is None else jnp.asarray(active, bool)
    linked = (taking_part[:, None] & taking_part) | jnp.eye(len(rows), dtype=bool)
    rows = jnp.where(taking_part[:, None], rows, 0)
    scores = jnp.where(linked, einsum("mc,nc->mn", rows, rows), -jnp.inf)
    return jax.nn.softmax((scores - scores.max(-1, keepdims=True)) / tau)


@built_in
def class_aware(
    tau: Positive = 0.1,
    normalise: Literal["unit", "means", "none"] = "unit",
    neighbours: Count | None = None,
    parts: Parts = ("P", "K", "A"),
) -> Rule:
    """C²Prompt's rule, Eqs. 9-11: in each block, softmax(H Hᵀ / τ) mixes the components of all clients.

    `normalise` turns histograms into class means of unit length, into class means, or leaves the raw sums, which
    favour the longest row and not the most alike. With `neighbours`, a row keeps only so many of its largest weights,
    and any that tie with the last. `parts` are the leaves that are mixed.
    """

    def aggregate(uploads: Uploads, key: Array) -> tuple[PyTree, Diagnostics]:
        if uploads.histograms is None:
            raise C2PromptError("class_aware needs histograms, which this method does not gather. c2prompt does.")
        rows = uploads.histograms
        if normalise != "none":
            rows = rows / jnp.maximum(uploads.class_counts, 1)[:, None, None]
        rows = _by_block(unit(rows) if normalise == "unit" else rows)
        active = jnp.repeat(uploads.active, uploads.histograms.shape[2])
        weights = jax.vmap(lambda block: class_aware_weights(block, tau, active))(rows)
        if neighbours:
            weakest = jax.lax.top_k(weights, min(neighbours, len(active)))[0][..., -1:]
            weights = shares(jnp.where(weights >= weakest, weights, 0))
        mixed = _mix_components(weights, _named(uploads.prompts, parts))
        return uploads.prompts | mixed, _summaries(weights, uploads.active)

    return stateless(aggregate, reads_histograms=True, compares_uploads=True)


@built_in
def attention(tau: Positive = 0.1, compare: Literal["prompts", "updates"] = "prompts") -> Rule:
    """Mixes whole clients by softmax(cosine / τ) of their parameters, or of their updates."""

    def aggregate(uploads: Uploads, key: Array) -> tuple[PyTree, Diagnostics]:
        weights = class_aware_weights(unit(flatten_from(1, getattr(uploads, compare))), tau, uploads.active)
        return mix(weights, uploads.prompts), {
            "weights": weights,
            "self_weight": jnp.diagonal(weights).mean(where=uploads.active),
        }

    return stateless(aggregate, compares_uploads=True)


@built_in
def matched() -> Rule:
    """FedAvg, after each client has paired every other's components one-to-one with its own, by least squared distance.

    Every leaf must be [client, block, component, ...]. Each client keeps its own order of components.
    """

    def aggregate(uploads: Uploads, key: Array) -> tuple[PyTree, Diagnostics]:
        leading = {leaf.shape[:3] for leaf in jax.tree.leaves(uploads.prompts)}
        if len(leading) != 1 or len(min(leading)) < 3:
            raise C2PromptError("matched needs prompts whose leaves are all [client, block, component, ...].")
        vectors, parts = flatten_from(3, uploads.prompts), client_shares(uploads)

        def weights_of(own: Array) -> Array:
            overlaps = einsum("env,kemv->kenm", own, vectors)
            pairings = jax.vmap(jax.vmap(_best_pairing))(jnp.where(parts[:, None, None, None] > 0, overlaps, 0))
            return flatten_from(2, einsum("k,kenm->enkm", parts, pairings))

        weights = _by_block(jax.lax.map(weights_of, vectors))
        return _mix_components(weights, uploads.prompts), _summaries(weights, uploads.active)

    return stateless(aggregate, compares_uploads=True)


def _best_pairing(overlaps: Array) -> Array:
    """The permutation matrix with the largest sum of `overlaps` [N, N]."""
    # The search never ends on a NaN.
    rows, columns = optax.assignment.hungarian_algorithm(-jnp.nan_to_num(overlaps, posinf=0, neginf=0))
    return jnp.zeros_like(overlaps).at[rows, columns].set(1)


def _named(prompts: dict[str, Array], parts: tuple[str, ...]) -> dict[str, Array]:
    wanted = set(parts) if set(parts) <= prompts.keys() else set("".join(parts).upper())
    if not wanted <= prompts.keys():
        raise C2PromptError(f"class_aware's parts are {', '.join(parts)}. Choose from: {', '.join(sorted(prompts))}.")
    return {name: prompts[name] for name in wanted}


def _by_block(leaf: Array) -> Array:
    """[K, E, N, ...] to [E, M, ...]"""
    return leaf.swapaxes(0, 1).reshape(leaf.shape[1], -1, *leaf.shape[3:])


def _mix_components(weights: Array, slots: PyTree) -> PyTree:
    """`weights` [E, M, M] over leaves [K, E, N, ...]."""
    mixed = jax.vmap(mix)(weights, jax.tree.map(_by_block, slots))
    return jax.tree.map(lambda new, old: new.reshape(old.swapaxes(0, 1).shape).swapaxes(0, 1), mixed, slots)


def _summaries(weights: Array, active: Array) -> Diagnostics:
    owner = jnp.repeat(jnp.arange(len(active)), weights.shape[-1] // len(active))
    return {
        "weights": weights,
        "self_weight": jnp.diagonal(weights, axis1=1, axis2=2).mean(0).mean(where=active[owner]),
        "within_client_weight": (weights * (owner[:, None] == owner)).sum(-1).mean(0).mean(where=active[owner]),
    }
