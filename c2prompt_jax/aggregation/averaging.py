"""Rules that take a weighted mean, or none."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from c2prompt_jax.aggregation.built_in import built_in, stateless
from c2prompt_jax.aggregation.interface import Diagnostics, Rule, Uploads
from c2prompt_jax.base.arrays import Array, PyTree, einsum, shares, take, where_rows
from c2prompt_jax.base.schema import PartShare, Positive


def mix(weights: ArrayLike, prompts: PyTree) -> PyTree:
    """Eq. 11: multiplies `weights` [M, M] into the leading axis, of size M, of every leaf of `prompts`.

    >>> mix([[0.5, 0.5], [0.0, 1.0]], {"P": jnp.array([2.0, 4.0])})["P"].tolist()
    [3.0, 4.0]
    """
    return jax.tree.map(lambda leaf: einsum("mn,n...->m...", jnp.asarray(weights), leaf), prompts)


def average(uploads: Uploads, weights: ArrayLike | None = None) -> PyTree:
    """For every client, the mean of the active clients' prompts, by `weights` [client] or else by their images.

    If no active client weighs anything, all weigh the same.

    >>> import c2prompt_jax as c2
    >>> uploads = c2.testing.example_uploads()
    >>> average(uploads, jnp.exp(-uploads.losses))["K"].shape == uploads.prompts["K"].shape
    True
    """
    return for_everyone(uploads, weighted_mean(client_shares(uploads, weights), uploads.prompts))


def client_shares(uploads: Uploads, weights: ArrayLike | None = None) -> Array:
    weights = jnp.where(uploads.active, uploads.images if weights is None else jnp.asarray(weights), 0)
    return shares(jnp.where(weights.sum() > 0, weights, uploads.active) * 1.0)


def weighted_mean(parts: Array, tree: PyTree) -> PyTree:
    used = where_rows(parts != 0, tree, jax.tree.map(jnp.zeros_like, tree))
    return jax.tree.map(lambda leaf: einsum("k,k...->...", parts, leaf), used)


def for_everyone(uploads: Uploads, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(uploads.active), *leaf.shape)), tree)


@built_in
def keep_own() -> Rule:
    """Every client keeps what it trained."""
    return stateless(lambda uploads, key: (uploads.prompts, {}), on_client=True)


@built_in
def fedavg() -> Rule:
    """Every client gets the mean of all, weighted by their images."""
    return stateless(
        lambda uploads, key: (average(uploads), {"weights": for_everyone(uploads, client_shares(uploads))})
    )


@built_in
def server_optimizer(transformation: optax.GradientTransformation) -> Rule:
    """Steps from the clients' mean starting point, with minus their mean update as the gradient (Reddi et al., 2021).

    >>> same_as_fedavg = server_optimizer(optax.sgd(1.0))
    """

    def init(uploads: Uploads) -> PyTree:
        return False, transformation.init(take(uploads.previous, 0))

    def update(uploads: Uploads, state: PyTree, key: Array) -> tuple[PyTree, PyTree, Diagnostics]:
        start, change = weighted_mean(client_shares(uploads), (uploads.previous, uploads.updates))
        # Some transformations remember the parameters that they began with, and `init` saw only their shapes.
        state = where_rows(state[0], state[1], transformation.init(start))
        step, state = transformation.update(jax.tree.map(jnp.negative, change), state, start)
        length = jnp.sqrt(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(step)))
        return for_everyone(uploads, optax.apply_updates(start, step)), (True, state), {"step_length": length}

    return Rule(init, update, reads_histograms=False)


@built_in
def fedavgm(learning_rate: Positive = 1.0, momentum: PartShare = 0.9) -> Rule:
    """FedAvg with momentum on the server."""
    return server_optimizer(optax.sgd(learning_rate, momentum))


@built_in
def fedadam(learning_rate: Positive = 0.01, b1: PartShare = 0.9, b2: PartShare = 0.99, eps: Positive = 1e-3) -> Rule:
    """Optax's Adam on the server, with its bias correction."""
    return server_optimizer(optax.adam(learning_rate, b1, b2, eps))


@built_in
def fedyogi(learning_rate: Positive = 0.01, b1: PartShare = 0.9, b2: PartShare = 0.99, eps: Positive = 1e-3) -> Rule:
    """Optax's Yogi on the server, with its bias correction."""
    return server_optimizer(optax.yogi(learning_rate, b1, b2, eps))
