"""One site's part of a request: its own row of what has the client axis, and no more than the markers allow."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.sites.encoding import address_of, decode, encode
from c2prompt_jax.backends.sites.link import Payload
from c2prompt_jax.backends.sites.names import Names
from c2prompt_jax.base.arrays import PyTree, take
from c2prompt_jax.methods.markers import AtClient, Drawn, Memory, PerPhase, Rows
from c2prompt_jax.methods.requests import Evaluate, Minimise, Request


@dataclass(frozen=True, eq=False)
class NeededRows:
    """A `Rows` without the rows that the site does not need."""

    rows: PyTree
    needed: np.ndarray  # [row]


@dataclass(frozen=True, eq=False)
class ForPhase:
    """A `PerPhase`, which the site files under `digest`. Its value is None if the site has it already."""

    digest: str
    value: PyTree


class Checksums:
    """Over one request, in which many sites get the same arrays."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[bytes, np.ndarray]] = {}

    def of(self, payload: Payload) -> str:
        return hashlib.sha256(json.dumps(payload.text).encode() + b"".join(map(self._of, payload.arrays))).hexdigest()

    def _of(self, array: np.ndarray) -> bytes:
        if (place := address_of(array)) not in self._known:
            self._known[place] = (
                hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).digest(),
                array,
            )
        return self._known[place][0]


@dataclass
class Part:
    """Cuts a request down to one client, who is then client 0 of one.

    Attributes:
        filed: The digests of the `PerPhase` values that the site has.
        digests: Those that it has once it has read this part.
    """

    client: int
    names: Names
    filed: frozenset[str] = frozenset()
    checksums: Checksums = field(default_factory=Checksums)

    def __post_init__(self) -> None:
        self.digests = set(self.filed)

    def of(self, request: Request) -> Request:
        """The site has the timeline, so it is told only the round's number."""
        own = slice(self.client, self.client + 1)
        changes: dict[str, Any] = {"now": request.now.number, "who": None, "unlabelled": request.unlabelled[own]}
        if isinstance(request, Evaluate):
            models = [model for model in request.models if model.client in (None, self.client)]
            return replace(request, **changes, models=[model._replace(client=_first(model.client)) for model in models])
        changes |= self._cut(request.values(request.SHARED), None) | self._cut(request.values(request.BY_CLIENT), own)
        if request.keep:
            changes["keep"] = replace(request.keep, own=self._cut(request.keep.own, own))
        if isinstance(request, Minimise) and request.update_weights is not None:
            changes["update_weights"] = request.update_weights[own]
        return replace(request, **changes)

    def _cut(self, tree: PyTree, own: slice | None) -> PyTree:
        return jax.tree.map(lambda leaf: self._cut_leaf(leaf, own), tree, is_leaf=_is_backbone)

    def _cut_leaf(self, leaf: Any, own: slice | None) -> Any:
        if isinstance(leaf, Rows):
            needed = np.asarray(leaf.needed if np.ndim(leaf.needed) == 1 else leaf.needed[self.client], bool)
            table = jax.tree.map(np.asarray, leaf.table)
            return NeededRows(table if needed.all() else take(table, needed), needed)
        if isinstance(leaf, PerPhase):
            digest = self.checksums.of(encode(value := self._cut(leaf.value, own), self.names))
            self.digests.add(digest)
            return ForPhase(digest, None if digest in self.filed else (value,))
        if isinstance(leaf, AtClient):  # A backbone crosses by its name. Anything else has to be sent after all.
            return self._cut(leaf.value, own)
        if isinstance(leaf, Drawn):
            return leaf if own is None or leaf.positions is None else replace(leaf, positions=leaf.positions[own])
        return leaf if own is None or isinstance(leaf, Memory) else np.asarray(leaf)[own]


def completed(part: Request, names: Names, filed: Callable[[str, Payload | None], Payload]) -> Request:
    """At the site, the request with its usual markers. `filed` stores a value, or finds it if given None."""

    def complete(tree: PyTree) -> PyTree:
        return jax.tree.map(complete_leaf, tree, is_leaf=_is_backbone)

    def complete_leaf(leaf: Any) -> Any:
        if isinstance(leaf, NeededRows):
            return Rows(jax.tree.map(lambda rows: _among_zeros(rows, leaf.needed), leaf.rows), leaf.needed)
        if isinstance(leaf, ForPhase):
            return complete(decode(filed(leaf.digest, leaf.value and encode(leaf.value[0], names)), names))
        return leaf

    keep = part.keep and replace(part.keep, own=complete(part.keep.own))
    return replace(part, **complete(part.values((*part.SHARED, *part.BY_CLIENT))), keep=keep)


def _first(client: int | None) -> int | None:
    return None if client is None else 0


def _is_backbone(node: Any) -> bool:
    return isinstance(node, Backbone)


def _among_zeros(rows: np.ndarray, needed: np.ndarray) -> np.ndarray:
    table = np.zeros((len(needed), *rows.shape[1:]), rows.dtype)
    table[needed] = rows
    return table
