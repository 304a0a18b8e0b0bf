"""Attention for TPUs, as Pallas kernels that keep an image's scores in the chip's own memory.

A ViT's sequence is short enough for one program to take all of an image, and the backward pass computes the weights
again. Heads are slices of the last axis, so nothing is transposed or padded to a TPU's 128 lanes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from c2prompt_jax.base.arrays import Array, product_precision


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def attend(queries: Array, keys: Array, values: Array, visible: Array | None, heads: int, interpret: bool) -> Array:
    """Queries [B, Q, D] over keys and values [B, S, D], or over those that are `visible` [S].

    With `interpret`, it runs on any device, slowly.
    """
    return _forward(queries, keys, values, visible, heads, interpret)[0]


def _forward(
    queries: Array, keys: Array, values: Array, visible: Array | None, heads: int, interpret: bool
) -> tuple[Array, list[Array]]:
    bias = jnp.where(True if visible is None else visible, jnp.zeros((len(keys), 1, keys.shape[1])), -jnp.inf)
    inputs = [queries, keys, values, bias]
    return _call(partial(_attend_image, heads), inputs, [queries], interpret)[0], inputs


def _backward(heads: int, interpret: bool, inputs: list[Array], cotangent: Array) -> tuple[Array | None, ...]:
    return *_call(partial(_gradients, heads), [*inputs, cotangent], inputs[:3], interpret), None


attend.defvjp(_forward, _backward)


def _call(kernel: Callable[..., None], inputs: list[Array], results: list[Array], interpret: bool) -> list[Array]:
    def specs(arrays: list[Array]) -> list[pl.BlockSpec]:
        return [pl.BlockSpec((None, *array.shape[1:]), lambda image: (image, 0, 0)) for array in arrays]

    shapes = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results]
    options: Any = {"grid": (len(inputs[0]),), "in_specs": specs(inputs), "out_specs": specs(results)}
    return list(pl.pallas_call(kernel, shapes, interpret=interpret, **options)(*inputs))


def _attend_image(heads: int, queries: Any, keys: Any, values: Any, bias: Any, attended: Any) -> None:
    for head in _columns(queries, heads):
        weights = _weights(queries[:, head], keys[:, head], bias[...])
        attended[:, head] = _product("qs,sd->qd", weights, values[:, head]).astype(attended.dtype)


def _gradients(heads: int, queries: Any, keys: Any, values: Any, bias: Any, cotangents: Any, *gradients: Any) -> None:
    for head in _columns(queries, heads):
        q, k, v, cotangent = (reference[:, head] for reference in (queries, keys, values, cotangents))
        weights, of_weights = _weights(q, k, bias[...]), _product("qd,sd->qs", cotangent, v)
        of_scores = weights * (of_weights - (weights * of_weights).sum(1, keepdims=True)) * q.shape[1] ** -0.5
        found = (
            _product("qs,sd->qd", of_scores, k),
            _product("sq,qd->sd", of_scores.T, q),
            _product("sq,qd->sd", weights.T, cotangent),
        )
        for reference, gradient in zip(gradients, found, strict=True):
            reference[:, head] = gradient.astype(reference.dtype)


def _columns(reference: Any, heads: int) -> Iterator[slice]:
    width = reference.shape[1] // heads
    return (slice(head * width, (head + 1) * width) for head in range(heads))


def _weights(queries: Array, keys: Array, bias: Array) -> Array:
    scores = _product("qd,sd->qs", queries, keys) * queries.shape[1] ** -0.5 + bias
    unscaled = jnp.exp(scores - scores.max(1, keepdims=True))
    return unscaled / unscaled.sum(1, keepdims=True)


def _product(axes: str, left: Array, right: Array) -> Array:
    """In the precision of `right`, summed in float32."""
    precision = product_precision(right.dtype)
    return jnp.einsum(axes, left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32)
