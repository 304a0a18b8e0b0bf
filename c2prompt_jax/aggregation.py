"""Class-aware prompt aggregation: softmax(H Hᵀ / τ) P (Eqs. 9-11), and what an aggregator is given."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from c2prompt_jax.arrays import Array, PyTree, einsum, unit
from c2prompt_jax.errors import C2PromptError

__all__ = ["Uploads", "class_aware_weights", "mix"]


class Uploads(NamedTuple):
    """What the server holds after a round of local training. Every array but `round` has the client axis first.

    Attributes:
        prompts: The trained prompts. For slots, a dict of `K` and `A` [client, block, component, width] and
            `P` [client, block, component, token, width].
        previous: The same, as the round started.
        histograms: Eq. 9, [client, block, component, real class]: each component's coefficient, summed over the
            client's images of a class. An image counts once, with its mean over the round's epochs.
            None if the method gathers no histograms.
        class_counts: Training images, [client, real class].
        active: Whether a client trained in this round, boolean [client].
        task_ids: Each client's task, as numbered in `results.json`, or -1 if it has none.
        round: The round, counted from 0 over the whole run.
        heads: The trained heads: `weight` [client, class of its task, width] and `bias` [client, class of its task].
        losses: Each client's mean loss over the round's steps.
    """

    prompts: PyTree
    previous: PyTree
    histograms: Array | None
    class_counts: Array
    active: Array
    task_ids: Array
    round: Array
    heads: PyTree = None
    losses: Array | None = None


Aggregator = Callable[[Uploads], PyTree]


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


def mix(weights: ArrayLike, prompts: PyTree) -> PyTree:
    """Eq. 11: multiplies `weights` [M, M] into the leading axis, of size M, of every leaf of `prompts`.

    >>> mix([[0.5, 0.5], [0.0, 1.0]], {"P": jnp.array([2.0, 4.0])})["P"].tolist()
    [3.0, 4.0]
    """
    return jax.tree.map(lambda leaf: einsum("mn,n...->m...", jnp.asarray(weights), leaf), prompts)


@partial(jax.jit, static_argnames="normalise")
def class_aware(uploads: Uploads, tau: float, normalise: bool = True) -> tuple[PyTree, dict[str, Array]]:
    """Eqs. 9-11 over all clients' components, block by block. Returns the new slots and two summaries of W.

    With `normalise`, histograms become class means of unit length. Raw sums favour the longest row, not the most alike.
    """
    assert uploads.histograms is not None
    histograms = uploads.histograms
    if normalise:
        histograms = unit(histograms / jnp.maximum(uploads.class_counts, 1)[:, None, None])
    clients, _, components, _ = histograms.shape
    active = jnp.repeat(uploads.active, components)
    owner = jnp.repeat(jnp.arange(clients), components)

    def aggregate_block(histograms: Array, slots: PyTree) -> tuple[PyTree, dict[str, Array]]:
        weights = class_aware_weights(histograms.reshape(clients * components, -1), tau, active)
        mixed = mix(weights, jax.tree.map(lambda leaf: leaf.reshape(clients * components, -1), slots))
        summaries = {
            "self_weight": jnp.diagonal(weights).mean(where=active),
            "within_client_weight": (weights * (owner[:, None] == owner)).sum(-1).mean(where=active),
        }
        return jax.tree.map(lambda new, old: new.reshape(old.shape), mixed, slots), summaries

    slots, summaries = jax.vmap(aggregate_block, in_axes=1, out_axes=(1, 0))(histograms, uploads.prompts)
    return slots, jax.tree.map(jnp.mean, summaries)
