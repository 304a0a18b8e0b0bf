"""Marks on values that do not simply cross between server and client. Traffic is measured by them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from c2prompt_jax.base.arrays import Array, PyTree, pytree
from c2prompt_jax.base.seeds import random_for


@dataclass(frozen=True)
class Memory:
    """Stands for an entry of each client's memory, anywhere in a request's `own`, `params` or label tokens."""

    name: str


@dataclass(frozen=True, eq=False)
class Keep:
    """Writes an entry of each client's memory from a request's result.

    `update(entry, result)` runs on one client, and gives the new entry and what to send in the place of the result.
    For `minimise`, both the result and what is sent are a `Trained`. If `own` is given, with the client axis first,
    the client's part of it is a third argument.
    """

    name: str
    update: Callable[..., tuple[PyTree, Any]]
    own: PyTree = None


@dataclass(frozen=True, eq=False)
class Rows:
    """A table that clients share, of which each is sent only the rows that `needed` [K, row] or [row] marks."""

    table: PyTree
    needed: np.ndarray


@dataclass(frozen=True, eq=False)
class PerPhase:
    """A value that stays the same throughout a phase, so that a client is sent it once."""

    value: PyTree


@dataclass(frozen=True, eq=False)
class AtClient:
    """A value that clients have already, such as another backbone, so that it is not sent."""

    value: PyTree


@dataclass(frozen=True, eq=False)
class Drawn:
    """Gaussian noise that clients draw for themselves. With `positions` [K], each client's differs."""

    seed: int
    purpose: str
    shape: tuple[int, ...]
    std: float = 1.0
    positions: np.ndarray | None = None

    def draw(self, *position: int) -> np.ndarray:
        return random_for(self.seed, self.purpose, *position).normal(0, self.std, self.shape).astype(np.float32)


MARKERS = (Memory, Rows, PerPhase, AtClient, Drawn)


@pytree
class Symmetric:
    """A result [F, F] of which a client sends the upper triangle."""

    value: Array


@pytree
class ByClass:
    """A result [C, ...] of which a client sends the rows of its own task's classes. The others must be zero."""

    value: PyTree


def is_marked_result(node: Any) -> bool:
    return isinstance(node, Symmetric | ByClass)


def unmarked(result: PyTree) -> PyTree:
    return jax.tree.map(lambda node: node.value if is_marked_result(node) else node, result, is_leaf=is_marked_result)
