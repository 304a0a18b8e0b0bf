"""Lets the runs of a sweep share what is slow to read and the same for all: the weights and the checked data."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from c2prompt_jax.base.messages import note, notes_so_far

Value = TypeVar("Value")

_MOST_KEPT = 6  # Weights are large, and a sweep may vary them without end.
_kept: ContextVar[dict[Hashable, tuple[Any, list[str]]] | None] = ContextVar("kept", default=None)


@contextmanager
def reusing() -> Iterator[None]:
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def reused(key: Hashable, make: Callable[[], Value], suits: Callable[[Value], bool] = lambda value: True) -> Value:
    """`make()` or, within `reusing`, what it gave before for this key. Its notes are repeated for each run."""
    if (kept := _kept.get()) is None:
        return make()
    if key in kept and suits(kept[key][0]):
        value, notes = kept[key]
    else:
        before = len(notes_so_far())
        value, notes = make(), notes_so_far()[before:]
    for message in notes:
        note(message)
    kept.pop(key, None)
    kept[key] = value, notes
    if len(kept) > _MOST_KEPT:
        del kept[next(iter(kept))]
    return value
