"""How alike tasks and classes are, judged by the prompt components that their images use.

A class's signature [E, T, N] is the mean coefficient of its images for every component. A task's signatures
cover only some slots, marked in its row of `covered` [T, T], and are zero elsewhere.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, einsum, length, shares

_TASKS_AT_ONCE = 25


class _Compared(NamedTuple):
    """Signatures, laid out once for many comparisons."""

    vectors: Array  # [E, T, Y, U * N]
    energy: Array  # [T, Y, E, U] squared length within each slot
    covered: Array  # [T, U]

    @classmethod
    def of(cls, signatures: Array, covered: Array) -> "_Compared":
        vectors = jnp.moveaxis(signatures.reshape(*signatures.shape[:3], -1), 2, 0)
        return cls(vectors, jnp.square(signatures).sum(-1), covered.astype(signatures.dtype))

    def similarities(self, task: Array) -> Array:
        """One task's signatures against all, [Y, T, Y].

        A similarity is the cosine on the slots that both sides cover, averaged over blocks and clipped at 0.
        """
        dots = einsum("eyv,etzv->ytze", self.vectors[:, task], self.vectors)
        own_lengths = length(einsum("yeu,tu->yte", self.energy[task], self.covered))
        other_lengths = length(einsum("tzeu,u->tze", self.energy, self.covered[task]))
        return jnp.maximum((dots / own_lengths[:, :, None] / other_lengths).mean(-1), 0)


def _sharpen(similarities: Array, exponent: float | Array) -> Array:
    # Dividing by the row's largest entry first keeps a high power from underflowing.
    return shares((similarities / jnp.maximum(similarities.max(-1, keepdims=True), 1e-30)) ** exponent)


@jax.jit
def task_relations(signatures: Array, covered: Array, exponent: float) -> Array:
    """Powder's R [T, T] from class signatures [T, Y, E, T, N]. Rows of started tasks sum to 1."""
    # A cosine does not tell the sum of a task's classes from their mean.
    similarities = jax.vmap(_Compared.of(signatures.sum(1, keepdims=True), covered).similarities)(
        jnp.arange(len(covered))
    )
    return _sharpen(similarities[:, 0, :, 0], exponent)


@partial(jax.jit, static_argnames="keep")
def class_relations(signatures: Array, covered: Array, tasks: Array, exponent: float, keep: int) -> tuple[Array, Array]:
    """The nonzero entries of Powder's Q, for the classes of `tasks` [K], worked out a few tasks at a time.

    Returns weights [K, Y, keep], largest first, and their columns, where class y of task t is column t * Y + y.
    """
    task_count, classes = signatures.shape[:2]
    compared = _Compared.of(signatures, covered)

    def rows_of(task: Array) -> tuple[Array, Array]:
        similarities = compared.similarities(task).at[:, task].multiply(jnp.eye(classes))
        nearest, columns = jax.lax.top_k(similarities.reshape(classes, -1), min(keep, task_count * classes))
        return _sharpen(nearest, exponent), columns

    return jax.lax.map(rows_of, tasks, batch_size=min(len(tasks), _TASKS_AT_ONCE))


@jax.jit
def positional_task_relations(signatures: Array, covered: Array, exponent: float) -> Array:
    """R [T, T] as the C²Prompt authors' code has it, from class signatures [T, Y, E, T, N].

    Each component gives a vector over a task's classes, and two tasks' vectors are compared position by position.
    """
    directions = signatures / length(jnp.square(signatures).sum(1, keepdims=True))
    blocks, components = signatures.shape[2], signatures.shape[4]
    shared_slots = einsum("tu,su->ts", covered.astype(signatures.dtype), covered.astype(signatures.dtype))
    cosines = einsum("tyeun,syeun->ts", directions, directions) / (jnp.maximum(shared_slots, 1) * blocks * components)
    return _sharpen(jnp.maximum(cosines, 0), exponent)
