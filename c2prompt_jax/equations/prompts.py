"""Slots of prompt components, and the prompt that they compose for an image (Eqs. 1-2).

A slot is a dict of keys `K` [E, N, D], attention vectors `A` [E, N, D] and prompts `P` [E, N, L, D].
A pool is the same with a leading task axis. Axis letters are listed in `arrays`.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import Array, PyTree, einsum, length, shares, take

Slots = dict[str, Array]

_DEPENDENT_BELOW = 1e-3  # A singular value, as a share of the largest.


class Mixture(NamedTuple):
    """The mixed slots that a task draws on. The task's own comes first."""

    selected: Array  # [U] rows of the mixed pool
    own_share: Array  # [U] the weight of the task's raw slot in each of them
    weight: Array  # [U] 1 / (number selected), or 0 for padding


def empty_pool(tasks: int, blocks: int, components: int, tokens: int, width: int) -> Slots:
    vectors = jnp.zeros((tasks, blocks, components, width), jnp.float32)
    return {"K": vectors, "A": vectors, "P": jnp.zeros((tasks, blocks, components, tokens, width), jnp.float32)}


def add_slots(pool: Slots, noise: PyTree, new: np.ndarray, stable: bool = True) -> Slots:
    """Fills the slots marked `new` [T] with unit components orthogonal to those of all earlier tasks.

    Once the components outnumber the dimensions, a slot is only orthogonal within itself.
    `noise` is Gaussian, in the pool's shapes. Unless `stable`, rounding decides part of the draw wherever earlier
    components are linearly dependent, as it did in the runs that the first release started.
    """

    def fill(stored: Array, random: np.ndarray) -> Array:
        slots = np.array(stored)
        slots[new] = random[new]
        vectors = slots.reshape(*slots.shape[:3], -1)
        blocks, components, dimensions = vectors.shape[1:]
        fits = np.arange(len(slots)) < dimensions // components
        if count := np.flatnonzero(new & fits).max(initial=-1) + 1:
            is_new = np.repeat(new[:count], components)
            for block in range(blocks):
                drawn = _orthonormal_to_others(vectors[:count, block].reshape(-1, dimensions), is_new, stable)
                vectors[new & fits, block] = drawn.reshape(-1, components, dimensions)
        vectors[new & ~fits] = _orthonormal(vectors[new & ~fits])
        return jnp.asarray(slots)

    return jax.tree.map(fill, pool, noise)


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    # In NumPy, since concurrent batched factorisations can deadlock JAX's CPU thread pool.
    return np.linalg.qr(rows.mT)[0].mT


def _orthonormal_to_others(rows: np.ndarray, is_new: np.ndarray, stable: bool) -> np.ndarray:
    """The new rows of [M, V]. QR would complete dependent old rows with directions made of rounding errors."""
    if stable and not is_new.all():
        _, lengths, directions = np.linalg.svd(rows[~is_new].astype(float), full_matrices=False)
        if not (spanned := lengths > _DEPENDENT_BELOW * lengths[0]).all():
            drawn, basis = rows[is_new].astype(float), directions[spanned]
            return _orthonormal(drawn - drawn @ basis.T @ basis)
    return _orthonormal(rows)[is_new]


@jax.jit
def mix_slots(relations: Array, pool: Slots) -> Slots:
    """Row t of the result is the sum over u of `relations[t, u]` times slot u."""
    return jax.tree.map(lambda slots: einsum("tu,u...->t...", relations, slots), pool)


@partial(jax.jit, static_argnames="most")
def select_mixtures(relations: Array, tasks: Array, started: Array, count: int, most: int) -> Mixture:
    """For each of `tasks`, the `count` started tasks that are most related to it, padded to `most`.

    `relations` is [T, T] and `started` is boolean [T].
    """

    def select(task: Array) -> Mixture:
        ranking = jnp.where(started, relations[task], -jnp.inf).at[task].set(jnp.inf)
        _, selected = jax.lax.top_k(ranking, min(most, len(relations)))
        used = started[selected] & (jnp.arange(len(selected)) < count)
        return Mixture(selected, relations[selected, task], shares(used.astype(jnp.float32)))

    return jax.vmap(select)(tasks)


def selected_slots(mixed_pool: Slots, mixture: Mixture, change: Slots | None = None) -> Slots:
    """A task's mixed slots [U, ...], after its raw slot has moved by `change` since the pool was mixed.

    Mixing is linear, so the pool is mixed once a round and shared by all clients.
    """
    slots = take(mixed_pool, mixture.selected)
    if change is None:
        return slots
    return jax.tree.map(lambda mixed, moved: mixed + einsum("u,...->u...", mixture.own_share, moved), slots, change)


def coefficients(query: Array, slots: Slots) -> Array:
    """Eq. 2: the cosine of `query * A` and `K`. Queries [B, D] and slots [T, ...] give [B, E, T, N]."""
    keys, attention = slots["K"], slots["A"]
    dots = einsum("bd,tend->betn", query, attention * keys)
    query_lengths = length(einsum("bd,tend->betn", jnp.square(query), jnp.square(attention)))
    key_lengths = length(einsum("tend,tend->etn", keys, keys))
    return dots / query_lengths / key_lengths


def compose(query: Array, slots: Slots, weight: Array) -> tuple[Array, Array]:
    """Eq. 1: each image's prompt [B, E, L, D] from slots with weights [T], and its coefficients [B, E, T, N]."""
    alpha = coefficients(query, slots)
    return einsum("betn,tenld->beld", alpha * weight[:, None], slots["P"]), alpha
