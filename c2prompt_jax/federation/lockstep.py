"""Plays a round of several independent federations together, so that their clients are vmapped as one.

Each federation's round runs in a thread, which waits whenever it makes a request. Requests of the same kind are joined
along the client axis and answered at once. Only one thread runs at any time, and always in the same order.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import fields, replace
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import Array, PyTree, for_each, pytree, take
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.requests import Backend, Minimise, Pool, Reply, Request, is_averaged
from c2prompt_jax.scenarios.timeline import Timeline

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_MOST_THREADS = 256
_MASKS = ("who", "unlabelled")


class FederationRound(NamedTuple):
    """A round of one federation, called a player below."""

    clients: np.ndarray  # Its clients' numbers among those of all federations.
    play: Callable[[Backend], Any]


def play_together(players: list[FederationRound], backend: Backend, timeline: Timeline) -> list[Any]:
    """What each player's `play` returns. `backend` and `timeline` are those of all players' clients together."""
    groups = (players[start : start + _MOST_THREADS] for start in range(0, len(players), _MOST_THREADS))
    return [outcome for group in groups for outcome in _play_group(group, backend, timeline)]


def _play_group(players: list[FederationRound], backend: Backend, timeline: Timeline) -> list[Any]:
    rounds = [_PausedRound(player) for player in players]
    try:
        for paused in rounds:
            paused.start()
        while waiting := [paused for paused in rounds if paused.kind]:
            # The phase that ends comes first, while its images are still on the devices.
            first = min(waiting, key=lambda paused: (paused.request.now.number, paused.replies))
            alike = [paused for paused in waiting if paused.kind == first.kind]
            reply = backend.answer(_joined_request(alike, timeline))
            for paused in alike:
                paused.resume(_own_part(reply, paused))
        return [paused.outcome for paused in rounds]
    finally:
        for paused in rounds:
            paused.abandon()


class _Abandoned(BaseException):
    pass


class _PausedRound:
    """The backend of one player. It has either a `request` of some `kind` that waits, or an `outcome`."""

    request: Request

    def __init__(self, player: FederationRound) -> None:
        self.clients, self.replies = player.clients, 0
        self.kind: list[Any] | None = None
        self.outcome: Any = None
        self._to_player, self._from_player = SimpleQueue[Reply | None](), SimpleQueue[Any]()
        self._thread = Thread(target=copy_context().run, args=(self._play, player.play), daemon=True)

    def answer(self, request: Request) -> Reply:
        self._from_player.put(request)
        if (reply := self._to_player.get()) is None:
            raise _Abandoned
        return reply

    def start(self) -> None:
        self._thread.start()
        self._wait()

    def resume(self, reply: Reply) -> None:
        self.replies += 1
        self._to_player.put(reply)
        self._wait()

    def abandon(self) -> None:
        self._to_player.put(None)
        with suppress(RuntimeError):  # It was never started.
            self._thread.join()

    def _play(self, play: Callable[[Backend], Any]) -> None:
        try:
            self.outcome = play(self)
            self._from_player.put(None)
        except BaseException as error:  # It is raised again in the caller's thread.
            self._from_player.put(error)

    def _wait(self) -> None:
        if isinstance(said := self._from_player.get(), BaseException):
            raise said
        self.request, self.kind = said, said and _kind_of(said)


def _is_reduced(request: Request) -> bool:
    return isinstance(request, Pool) or is_averaged(request)


def _kind_of(request: Request) -> list[Any]:
    """Equal for requests that can be joined. A result without a client axis could not be taken apart again."""
    if _is_reduced(request):
        return [object()]
    shared, by_client = request.values(request.SHARED), request.values(request.BY_CLIENT)
    options = [each.name for each in fields(request) if each.name not in (*shared, *by_client, *_MASKS, "now")]
    return [
        type(request),
        request.now.number,
        jax.tree.structure((shared, by_client)),
        [np.shape(leaf) for leaf in jax.tree.leaves(shared)],
        [np.shape(leaf)[1:] for leaf in jax.tree.leaves(by_client)],
        request.values(tuple(options)),
    ]


def _joined_request(alike: list[_PausedRound], timeline: Timeline) -> Request:
    """What a federation's clients share becomes part of each one's `own`."""
    first, rows = alike[0].request, np.concatenate([paused.clients for paused in alike])
    names = (*first.BY_CLIENT, *_MASKS, *(["update_weights"] if isinstance(first, Minimise) else []))

    def by_client(paused: _PausedRound) -> dict[str, PyTree]:
        (shared,) = paused.request.values(first.SHARED).values()
        return paused.request.values(names) | {"own": (for_each(len(paused.clients), shared), paused.request.own)}

    def spread(*parts: Array) -> np.ndarray:
        whole = np.zeros((timeline.clients, *parts[0].shape[1:]), parts[0].dtype)
        whole[rows] = np.concatenate(parts)
        return whole

    delegate: Any = (
        {"objective": _OwnObjective()} if isinstance(first, Minimise) else {"function": Partial(_own_function)}
    )
    return replace(
        first, now=timeline.round(first.now.number), **delegate, **jax.tree.map(spread, *map(by_client, alike))
    )


def _own_part(reply: Reply, paused: _PausedRound) -> Reply:
    values, rows = reply.values, paused.clients
    if not _is_reduced(paused.request):
        values = take(values, rows)
    elif isinstance(paused.request, Minimise):
        values = paused.request.map_client_rows(partial(take, index=rows), values)
    return Reply(values, reply.answered[rows])


@pytree
class _OwnObjective(Objective):
    """Delegates to an objective that each client brings as part of `own`."""

    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> Any:
        return own[0].terms(backbone, params, own[1], batch)

    def weights(self, own: PyTree, labels: Array, mask: Array) -> Any:
        return own[0].weights(own[1], labels, mask)

    def combine(self, own: PyTree, totals: dict[str, Array]) -> Any:
        return own[0].combine(own[1], totals)

    def teach(self, backbone: "Backbone", start: PyTree, own: PyTree, batch: Batch) -> Any:
        return own[0].teach(backbone, start, own[1], batch)

    def after_step(self, params: PyTree, own: PyTree) -> PyTree:
        return own[0].after_step(params, own[1])

    def summarise(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> PyTree:
        return own[0].summarise(backbone, params, own[1], batch)


def _own_function(backbone: "Backbone", own: PyTree, batch: Batch) -> PyTree:
    return own[0](backbone, own[1], batch)
