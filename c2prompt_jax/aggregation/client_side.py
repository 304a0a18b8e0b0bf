"""Rules that reach into the clients: to ask them for more, or to add a term to their loss."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation.averaging import client_shares, fedavg, for_everyone, keep_own, weighted_mean
from c2prompt_jax.aggregation.built_in import built_in, stateless
from c2prompt_jax.aggregation.combinators import chain
from c2prompt_jax.aggregation.interface import Aggregator, ClientModel, Diagnostics, OnClient, Rule, Uploads, as_rule
from c2prompt_jax.base.arrays import Array, PyTree, einsum
from c2prompt_jax.base.schema import NonNegative, Positive


@built_in
def ask(rule: Aggregator, **requests: OnClient) -> Rule:
    """Gives `rule` the sum of each `request(model, batch)` over a client's images, as `uploads.statistics[name]`.

    A request must count only the images that `batch.mask` marks. It sees the model as trained in this round.

    >>> from c2prompt_jax.aggregation import average
    >>> def hits(model, batch):
    ...     return ((model.logits(batch).argmax(1) == batch.labels) * batch.mask).sum()
    >>> by_hits = ask(lambda uploads: average(uploads, uploads.statistics["hits"]), hits=hits)
    """
    return replace(as_rule(rule), requests={**as_rule(rule).requests, **requests})


@built_in
def penalise(**penalties: OnClient) -> Rule:
    """Adds each `penalty(model, batch)` to the clients' loss, and leaves their uploads as they are.

    A penalty is a scalar, or one value for each image, of which the mean is taken.

    >>> decay = penalise(decay=lambda model, batch: 1e-4 * jnp.square(model.head["weight"]).sum())
    """
    return replace(keep_own(), penalties=penalties)


def class_sums(model: ClientModel, batch: Any) -> dict[str, Array]:
    """A request, for each client's `sums` and `squares` [real class, width] of the frozen features."""
    membership = einsum("by,yc->cb", batch.membership, model.classes)
    return {
        "sums": einsum("cb,bd->cd", membership, batch.query),
        "squares": einsum("cb,bd->cd", membership, jnp.square(batch.query)),
    }


def _squared_gradients(model: ClientModel, batch: Any) -> PyTree:
    def squared(one: Any) -> PyTree:
        gradient = jax.grad(lambda prompts: jax.nn.log_softmax(model.logits(one, prompts))[0, one.labels[0]])
        return jax.tree.map(jnp.square, gradient(model.prompts))

    return weighted_mean(batch.mask * 1.0, batch.each(squared))


@built_in
def fisher(floor: Positive = 1e-8) -> Rule:
    """Averages each coordinate by the clients' diagonal empirical Fisher information (Matena and Raffel, 2022).

    `floor` is added for each image, so that a coordinate on which no client's loss depends gets FedAvg.
    """

    def aggregate(uploads: Uploads, key: Array) -> tuple[PyTree, Diagnostics]:
        assert uploads.statistics is not None
        floors, active = floor * jnp.maximum(uploads.images.sum(), 1) * client_shares(uploads), uploads.active * 1.0

        def merge(information: Array, values: Array) -> Array:
            weights = jax.vmap(jnp.add)(information, floors)
            return weighted_mean(active, weights * values) / weighted_mean(active, weights)

        return for_everyone(uploads, jax.tree.map(merge, uploads.statistics["fisher"], uploads.prompts)), {}

    return stateless(aggregate, requests={"fisher": _squared_gradients})


@built_in
def proximal(mu: NonNegative = 0.01) -> Rule:
    """Adds μ/2 ‖prompts - previous‖² to the clients' loss."""

    def penalty(model: ClientModel, batch: Any) -> Array:
        squares = jax.tree.map(lambda new, old: jnp.square(new - old).sum(), model.prompts, model.previous)
        return jnp.asarray(mu / 2 * sum(jax.tree.leaves(squares)))

    return penalise(proximal=penalty)


@built_in
def fedprox(mu: NonNegative = 0.01) -> Rule:
    """FedAvg with the proximal term (Li et al., 2020)."""
    return chain(proximal(mu), fedavg())
