"""A site replies with a flat list of arrays. The server knows their shapes and their meaning from its own request."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backends.sites.encoding import in_32_bits
from c2prompt_jax.base.arrays import PyTree, in_float64, take
from c2prompt_jax.methods.markers import ByClass, Symmetric, is_marked_result
from c2prompt_jax.methods.requests import Minimise, Pool, Request, Trained

LARGEST = 1e18  # The square of a larger value is not finite in float32.


class BadReplyError(Exception):
    """Its text is the reason for which the site is left out."""


def of_first_client(request: Request, values: PyTree) -> PyTree:
    """A reply's values without any client axis."""
    if isinstance(request, Minimise):
        return request.map_client_rows(lambda part: take(jax.tree.map(np.asarray, part), 0), values)
    return values if isinstance(request, Pool) else take(jax.tree.map(np.asarray, values), 0)


def pack(values: PyTree, classes: np.ndarray | None) -> list[np.ndarray]:
    """One client's values. Of a `ByClass` they are the rows of `classes`, or with None all rows."""
    arrays = []
    for node in jax.tree.leaves(values, is_leaf=is_marked_result):
        if isinstance(node, Symmetric):
            arrays.append(np.asarray(node.value)[..., *np.triu_indices(node.value.shape[-1])])
        elif isinstance(node, ByClass) and classes is not None:
            arrays += [np.asarray(leaf)[classes] for leaf in jax.tree.leaves(node)]
        else:
            arrays += jax.tree.leaves(node)
    return list(map(in_32_bits, arrays))


def unpack(arrays: list[np.ndarray], like: PyTree, classes: np.ndarray | None) -> PyTree:
    remaining = iter(arrays)

    def by_class(leaf: np.ndarray) -> np.ndarray:
        rows = next(remaining)
        whole = np.zeros(leaf.shape, rows.dtype)
        whole[classes] = rows
        return whole

    def restore(node: Any) -> Any:
        if isinstance(node, Symmetric):
            upper, (rows, columns) = next(remaining), np.triu_indices(node.value.shape[-1])
            whole: Any = np.zeros(node.value.shape, upper.dtype)
            whole[..., rows, columns] = whole[..., columns, rows] = upper
            return Symmetric(whole)
        return jax.tree.map(by_class if isinstance(node, ByClass) and classes is not None else take_next, node)

    def take_next(leaf: np.ndarray) -> np.ndarray:
        return next(remaining)

    return jax.tree.map(restore, like, is_leaf=is_marked_result)


def require_sound(arrays: list[np.ndarray], like: list[np.ndarray]) -> None:
    if [(each.shape, each.dtype) for each in arrays] != [(each.shape, each.dtype) for each in like]:
        raise BadReplyError("its reply has other shapes than were asked for")
    if not all(each.dtype.kind != "f" or (np.abs(each) <= LARGEST).all() for each in arrays):
        raise BadReplyError("its reply has values that are not finite")


def collect(request: Request, blank: PyTree, answers: Iterable[tuple[int, PyTree]]) -> PyTree:
    """The reply's values, from those of a request that nobody answered and each client's as they arrive."""
    if isinstance(request, Pool):
        total = in_float64(blank)
        for _, values in answers:
            part = request.limit(in_float64(values)) if request.limit else values
            total = jax.tree.map(np.add, total, part)
        return total
    result = jax.tree.map(np.array, blank)
    for client, values in answers:
        if isinstance(request, Minimise) and request.update_weights is not None:
            result = _with_update(request, result, client, values)
        else:
            _write_row(result, client, values)
    return result


def _with_update(request: Minimise, total: Trained, client: int, trained: Trained) -> Trained:
    _write_row(total.losses, client, trained.losses)
    if not request.weigh:
        _write_row(total.tally, client, trained.tally)
    if request.update_weights is None or not request.update_weights[client]:
        return total
    update = request.weighted_update(client, trained.params, trained.tally)
    tally = jax.tree.map(np.add, total.tally, trained.tally) if request.weigh else total.tally
    return Trained(jax.tree.map(np.add, total.params, update), tally, total.losses)


def _write_row(whole: PyTree, client: int, values: PyTree) -> None:
    """A part that the client left out, as None, stays as it is."""

    def write(row: PyTree, table: PyTree) -> None:
        if row is not None:
            table[client] = row

    jax.tree.map(write, values, whole, is_leaf=lambda node: node is None)
