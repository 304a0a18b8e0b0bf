"""Long computations of the server's own, which a dry run skips."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import jax
import numpy as np

from c2prompt_jax.base.arrays import PyTree

_SKIPPING = ContextVar("skipping the server's work", default=False)


def on_server(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)` or, in a dry run, zeros of its shapes. JAX must be able to trace it."""
    if not _SKIPPING.get():
        return function(*arguments)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(partial(function, *arguments)))


@contextmanager
def skipping_server_work() -> Iterator[None]:
    token = _SKIPPING.set(True)
    try:
        yield
    finally:
        _SKIPPING.reset(token)
