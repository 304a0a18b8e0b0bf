"""Rules that change each client's own update, which is its prompts less those that it started the round with."""

from typing import Annotated

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation.built_in import built_in, stateless
from c2prompt_jax.aggregation.interface import Diagnostics, Rule, Uploads
from c2prompt_jax.base import schema
from c2prompt_jax.base.arrays import Array, PyTree, flatten_from, length
from c2prompt_jax.base.schema import NonNegative, Positive

_Bits = Annotated[int, schema.Constraint(lambda bits: 1 <= bits <= 16, "from 1 to 16")]


@built_in
def clip(norm: Positive) -> Rule:
    """Shortens an update to the Euclidean length `norm`, over all its leaves, if it is longer."""

    def change(uploads: Uploads, key: Array) -> tuple[PyTree, Diagnostics]:
        vectors = flatten_from(1, uploads.updates)
        largest = jnp.maximum(jnp.abs(vectors).max(1), 1)  # The square of a faulty update may overflow.
        scales = jnp.minimum(1, norm / largest / length(jnp.square(vectors / largest[:, None]).sum(1)))
        shortened = jax.tree.map(lambda leaf: jax.vmap(jnp.multiply)(scales, leaf), uploads.updates)
        return _moved(uploads, shortened), {"clipped": (scales < 1).mean(where=uploads.active)}

    return stateless(change, on_client=True)


@built_in
def add_noise(std: NonNegative) -> Rule:
    """Adds independent Gaussian noise to every value of every client. This is no privacy guarantee."""

    def change(uploads: Uploads, key: Array) -> tuple[PyTree, Diagnostics]:
        keys = _keys_like(uploads.prompts, key)
        return jax.tree.map(
            lambda leaf, key: leaf + std * jax.random.normal(key, leaf.shape), uploads.prompts, keys
        ), {}

    return stateless(change, on_client=True)


@built_in
def quantise(bits: _Bits = 8, stochastic: bool = True) -> Rule:
    """Rounds each leaf of an update to 2^bits levels from its least to its largest value, without bias if `stochastic`.

    Before any rule of the server's, this is what clients send, and the traffic shrinks with it.
    """

    def rounded(leaf: Array, key: Array) -> Array:
        values = flatten_from(1, leaf)
        least = values.min(1, keepdims=True)
        step = (values.max(1, keepdims=True) - least) / (2**bits - 1)
        offset = jax.random.uniform(key, values.shape) if stochastic else 0.5
        levels = jnp.floor((values - least) / jnp.where(step > 0, step, 1) + offset).clip(0, 2**bits - 1)
        return (least + levels * step).reshape(leaf.shape)

    def change(uploads: Uploads, key: Array) -> tuple[PyTree, Diagnostics]:
        return _moved(uploads, jax.tree.map(rounded, uploads.updates, _keys_like(uploads.prompts, key))), {}

    return stateless(change, on_client=True, bits=lambda round_number: bits)


def _moved(uploads: Uploads, updates: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, uploads.previous, updates)


def _keys_like(tree: PyTree, key: Array) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, jax.random.split(key, len(leaves)))
