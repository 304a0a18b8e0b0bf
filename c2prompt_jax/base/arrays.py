"""Array types, the legend of axis letters, and full-precision arithmetic.

B examples        S tokens of a sequence    D the backbone's width
K clients         T, U tasks                M components of all clients
C real classes    Y classes of one task     J phases
E prompted blocks N components of a slot    L tokens of a prompt
"""

from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array
PyTree = Any

# Accelerators round float32 products by default, and relations raise the result to the 30th power.
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def product_precision(dtype: Any) -> str:
    """JAX's `precision` for a product in `dtype`, which keeps an accelerator from rounding float32."""
    return "highest" if jnp.dtype(dtype) == jnp.float32 else "default"


def length(squared_length: Array) -> Array:
    """A square root that can be divided by and differentiated at zero."""
    return jnp.sqrt(squared_length + 1e-24)


def unit(vectors: Array) -> Array:
    """Scales the last axis to length 1. Zero stays zero."""
    return vectors / length(jnp.square(vectors).sum(-1, keepdims=True))


def shares(weights: Array) -> Array:
    """Scales the last axis to sum to 1. Zero stays zero."""
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total > 0, total, 1)


def take(tree: PyTree, index: Any) -> PyTree:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def flatten_from(axis: int, tree: PyTree) -> Array:
    """Joins all leaves, flattened from `axis` on, along that axis."""
    return jnp.concatenate([leaf.reshape(*leaf.shape[:axis], -1) for leaf in jax.tree.leaves(tree)], axis)


def where_rows(condition: Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """Selects between two pytrees along the leading axes that `condition` has."""

    def select(first: Array, second: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, first.ndim)), first, second)

    return jax.tree.map(select, chosen, otherwise)


@jax.jit
def put_rows(tree: PyTree, rows: Array, values: PyTree, where: Array) -> PyTree:
    """Writes `values[k]` to row `rows[k]` of every leaf, for each k at which `where` holds."""
    return jax.tree.map(
        lambda leaf, new: leaf.at[jnp.where(where, rows, len(leaf))].set(new, mode="drop"), tree, values
    )


@jax.jit
def average_rows(tree: PyTree, rows: Array, values: PyTree, weights: Array) -> PyTree:
    """Replaces row r of every leaf by the weighted mean of the `values[k]` with `rows[k] == r`, if they weigh anything.

    `weights` may have further axes of the leaves, [K, ...]. A value that has a row to itself is copied exactly.
    """
    if not jax.tree.leaves(tree):
        return tree
    rows, count = jnp.maximum(rows, 0), len(jax.tree.leaves(tree)[0])
    totals = jax.ops.segment_sum(weights * 1.0, rows, count)
    parts = weights / jnp.where(totals[rows] > 0, totals[rows], 1)

    def average(leaf: Array) -> Array:
        part = jnp.expand_dims(parts, range(parts.ndim, leaf.ndim))
        return jax.ops.segment_sum(jnp.where(part > 0, part * leaf, 0), rows, count)

    return where_rows(totals > 0, jax.tree.map(average, values), tree)


def used_inputs(program: Any) -> list[bool]:
    """For each leaf that a traced function takes, whether anything reads it. `program` is from `jax.make_jaxpr`."""
    jaxpr = program.jaxpr
    read = {id(variable) for group in (jaxpr.outvars, *(step.invars for step in jaxpr.eqns)) for variable in group}
    return [id(variable) in read for variable in jaxpr.invars]


def in_float32(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), tree)


def in_float64(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), tree)


def count_values(tree: PyTree) -> int:
    return sum(int(leaf.size) for leaf in jax.tree.leaves(tree))


def size_in_bytes(tree: PyTree) -> int:
    return sum(int(leaf.size) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


Class = TypeVar("Class")
STATIC = {"static": True}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def pytree(cls: type[Class]) -> type[Class]:
    """Makes a frozen dataclass that JAX can map over. Fields with `metadata=STATIC` are part of the program."""
    made: Any = dataclass(frozen=True)(cls)
    static = [each.name for each in fields(made) if each.init and each.metadata.get("static")]
    mapped = [each.name for each in fields(made) if each.init and each.name not in static]

    # Under `register_dataclass`, two classes with the same fields have equal structures, so `jit` may run the program
    # of one for the other. Here the class is part of the structure.
    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in mapped], (made, *(getattr(node, name) for name in static))

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, fixed = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, mapped), children, strict=True)), fixed

    def unflatten(fixed: tuple[Any, ...], children: Any) -> Any:
        return made(**dict(zip([*static, *mapped], [*fixed[1:], *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(made, flatten_with_keys, unflatten, flatten)
    return cast(type[Class], made)


def for_each(count: int, tree: PyTree) -> PyTree:
    """Gives every leaf a leading axis of `count` equal rows, without copying it."""
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *np.shape(leaf))), tree)


def grown(old: np.ndarray, new: Array | np.ndarray) -> np.ndarray:
    """In a continuation, tasks, classes and clients keep their numbers, so an old array is a corner of the new one."""
    whole = np.array(new)
    whole[tuple(map(slice, old.shape))] = old
    return whole


def named_leaves(tree: PyTree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }
