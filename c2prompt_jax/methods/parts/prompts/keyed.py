"""Prompts that an image picks by their keys, as L2P and DualPrompt have them."""

import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import Array, einsum, unit
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.methods.context import Federation

Keyed = dict[str, Array]  # Keys `K` [E, N, D] and prompts `P` [E, N, L, D].


def uniform(federation: Federation, name: str, *shape: int) -> Array:
    """U(0, 1), [*shape, D]."""
    random = random_for(federation.seed, f"keyed prompts {name}")
    return jnp.asarray(random.uniform(size=(*shape, federation.width)).astype(np.float32))


def initial_keyed(federation: Federation, blocks: int, count: int, length: int) -> Keyed:
    return {"K": uniform(federation, "K", blocks, count), "P": uniform(federation, "P", blocks, count, length)}


def key_cosines(query: Array, keyed: Keyed) -> Array:
    """[B, E, N]"""
    return einsum("bd,end->ben", unit(query), unit(keyed["K"]))


def pick(keyed: Keyed, cosines: Array, chosen: Array) -> tuple[Array, Array]:
    """The prompts [B, E, U, L, D] at `chosen` [B, E, U], and the loss [B] that pulls their keys to the query."""
    prompts = keyed["P"][jnp.arange(len(keyed["P"]))[:, None], chosen]
    return prompts, (1 - jnp.take_along_axis(cosines, chosen, axis=-1).mean(-1)).sum(-1)
