"""Flash attention (Dao et al., 2022) for NVIDIA GPUs, as Pallas kernels that Triton compiles.

Arrays stay [B, S, H, d], as the projections leave them, so nothing is transposed. A program works on one tile of one
image and head. A sequence may have any length, since the rows past its end are masked.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from c2prompt_jax.base.arrays import Array, product_precision

_TILE = 64

Projected = tuple[Array, ...]  # Queries [B, Q, H, d], keys and values [B, S, H, d]; or all in one, [B, S, 3, H, d].


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def attend(projected: Projected, visible: Array | None, interpret: bool) -> Array:
    """[B, Q, H, d], over all keys or those that are `visible` [S]. With `interpret`, it runs on any device, slowly."""
    return _forward(projected, visible, interpret)[0]


def _forward(projected: Projected, visible: Array | None, interpret: bool) -> tuple[Array, tuple[Any, ...]]:
    batch, count, *_, heads, width = projected[0].shape
    attended = jax.ShapeDtypeStruct((batch, count, heads, width), projected[0].dtype)
    log_totals = jax.ShapeDtypeStruct((batch, heads, count), jnp.float32)
    masks = [] if visible is None else [jnp.broadcast_to(visible.astype(jnp.int32), (batch, heads, len(visible)))]
    results = _call(_attend_tile, count, projected, masks, [attended, log_totals], interpret)
    return results[0], (projected, masks, *results)


def _backward(interpret: bool, saved: tuple[Any, ...], cotangent: Array) -> tuple[Projected, None]:
    projected, masks, *results = saved
    longest = max(array.shape[1] for array in projected)
    return tuple(_call(_gradient_tiles, longest, projected, [*results, cotangent, *masks], projected, interpret)), None


attend.defvjp(_forward, _backward)


def _call(
    kernel: Callable[..., None],
    rows: int,
    projected: Projected,
    others: list[Array],
    results: Sequence[Any],
    interpret: bool,
) -> list[Array]:
    """Runs `kernel(query count, key count, references to the projections, to the others, to the results)`."""

    def spec(array: Any) -> pl.BlockSpec:
        room = max(_TILE, pl.next_power_of_2(max(each.shape[1] for each in projected)))
        if array.ndim == 3:
            return pl.BlockSpec((None, None, room), lambda tile, image, head: (image, head, 0))
        parts = (4,) * (array.ndim - 4)  # Triton's blocks have sizes that are powers of two.
        shape = (None, room, *parts, None, array.shape[-1])
        return pl.BlockSpec(shape, lambda tile, image, head: (image, 0, *[0] * len(parts), head, 0))

    def grouped(*references: Any) -> None:
        first, second = len(projected), len(projected) + len(others)
        lengths = projected[0].shape[1], projected[-1].shape[1]
        kernel(*lengths, references[:first], references[first:second], references[second:])

    call = pl.pallas_call(
        grouped,
        [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results],
        grid=(pl.cdiv(rows, _TILE), len(projected[0]), projected[0].shape[-2]),
        in_specs=[spec(array) for array in (*projected, *others)],
        out_specs=[spec(like) for like in results],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name=kernel.__name__.lstrip("_"),
    )
    return list(call(*projected, *others))


def _attend_tile(query_count: int, key_count: int, projected: Any, masks: Any, results: Any) -> None:
    (queries, keys, values), own = _three(projected), pl.program_id(0)
    q = _load(queries, own, query_count)

    def add_tile(tile: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weighted, largest, total = so_far
        scores = _scores(q, _load(keys, tile, key_count), _real_keys(masks, tile, key_count))
        new_largest = jnp.maximum(largest, scores.max(1))
        weights, rescale = jnp.exp(scores - new_largest[:, None]), jnp.exp(largest - new_largest)
        weighted = weighted * rescale[:, None] + _product(weights, _load(values, tile, key_count))
        return weighted, new_largest, total * rescale + weights.sum(1)

    start = jnp.zeros(q.shape, jnp.float32), jnp.full(_TILE, -jnp.inf, jnp.float32), jnp.zeros(_TILE, jnp.float32)
    weighted, largest, total = jax.lax.fori_loop(0, pl.cdiv(key_count, _TILE), add_tile, start)
    _store(results[0], own, query_count, weighted / total[:, None])
    _store(results[1], own, query_count, largest + jnp.log(total))


def _gradient_tiles(query_count: int, key_count: int, projected: Any, others: Any, results: Any) -> None:
    """The gradients of one tile of queries, and of the tile of keys and values at the same rows."""
    (queries, keys, values), own = _three(projected), pl.program_id(0)
    saved, masks = others[:3], others[3:]

    def query_side(tile: Array) -> tuple[Array, ...]:
        # A query past the end has a cotangent of zero, and so adds nothing.
        q, attended, log_totals, cotangent = (_load(each, tile, query_count) for each in (queries, *saved))
        return q, cotangent, log_totals, (attended.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(1)

    def key_side(tile: Array) -> tuple[Array, ...]:
        return _load(keys, tile, key_count), _load(values, tile, key_count), _real_keys(masks, tile, key_count)

    def weights_and_slopes(of_queries: tuple[Array, ...], of_keys: tuple[Array, ...]) -> tuple[Array, Array]:
        (q, cotangent, log_totals, mean_slope), (k, v, real_keys) = of_queries, of_keys
        weights = jnp.exp(_scores(q, k, real_keys) - log_totals[:, None])
        slopes = weights * (_product(cotangent, v.T) - mean_slope[:, None]) * q.shape[1] ** -0.5
        return weights.astype(q.dtype), slopes.astype(q.dtype)

    own_queries = query_side(own)

    def add_keys(tile: Array, so_far: Array) -> Array:
        of_keys = key_side(tile)
        return so_far + _product(weights_and_slopes(own_queries, of_keys)[1], of_keys[0])

    zeros, (to_queries, to_keys, to_values) = jnp.zeros(own_queries[0].shape, jnp.float32), _three(results)
    _store(to_queries, own, query_count, jax.lax.fori_loop(0, pl.cdiv(key_count, _TILE), add_keys, zeros))
    own_keys = key_side(own)

    def add_queries(tile: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        of_queries = query_side(tile)
        weights, slopes = weights_and_slopes(of_queries, own_keys)
        return so_far[0] + _product(slopes.T, of_queries[0]), so_far[1] + _product(weights.T, of_queries[1])

    of_keys, of_values = jax.lax.fori_loop(0, pl.cdiv(query_count, _TILE), add_queries, (zeros, zeros))
    _store(to_keys, own, key_count, of_keys)
    _store(to_values, own, key_count, of_values)


def _three(references: Sequence[Any]) -> Sequence[Any]:
    """Those of the queries, keys and values. A joined array gives itself with each position along its axis of 3."""
    return references if len(references) == 3 else [(references[0], jnp.int32(part)) for part in range(3)]


def _scores(queries: Array, keys: Array, real_keys: Array) -> Array:
    return jnp.where(real_keys[None], _product(queries, keys.T) * queries.shape[1] ** -0.5, -jnp.inf)


def _product(left: Array, right: Array) -> Array:
    """In the precision of `right`, summed in float32."""
    precision = product_precision(right.dtype)
    return jnp.dot(left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32)


def _real_keys(masks: Sequence[Any], tile: Array, length: int) -> Array:
    return _load(masks[0], tile, length) > 0 if masks else _real_rows(tile, length)


def _real_rows(tile: Array, length: int) -> Array:
    return tile * _TILE + jnp.arange(_TILE) < length


def _tile(source: Any, tile: Array, length: int) -> tuple[Any, Array]:
    """A reference to a tile's rows, and their mask. Triton takes only one step of indexing."""
    reference, *part = source if isinstance(source, tuple) else (source,)
    real = _real_rows(tile, length)
    return reference.at[pl.ds(tile * _TILE, _TILE), *part], real if reference.ndim == 1 else real[:, None]


def _load(source: Any, tile: Array, length: int) -> Array:
    rows, mask = _tile(source, tile, length)
    return jnp.asarray(triton.load(rows, mask=mask, other=0))


def _store(target: Any, tile: Array, length: int, values: Array) -> None:
    rows, mask = _tile(target, tile, length)
    triton.store(rows, values.astype(rows.dtype), mask=mask)
