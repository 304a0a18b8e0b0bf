"""Lets several independent federations share the engine's operations, so that their clients are vmapped together.

Methods are pure, so no threads are needed. Each federation's round runs until it asks for an operation. The requests
are joined along the client axis and answered at once, and each round is replayed with its answers so far.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from c2prompt_jax.backends.vmap.steps import as_pytree
from c2prompt_jax.base.arrays import Array, PyTree, take
from c2prompt_jax.methods.interface import Batch, Clients, LabelTokens, Objective, Recipe, Round, pytree
from c2prompt_jax.scenarios.timeline import Timeline

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


class Player(NamedTuple):
    clients: np.ndarray  # Its clients' numbers among all players' clients.
    play: Callable[[Callable[[Round], Clients]], Any]


class _Unanswered(Exception):  # noqa: N818
    def __init__(self, kind: tuple[Any, ...], shared: PyTree, by_client: dict[str, PyTree]) -> None:
        self.kind, self.shared, self.by_client = kind, shared, by_client


class _Replay:
    """Implements `methods.interface.Clients` from a list of answers."""

    def __init__(self, answers: Any, now: Round) -> None:
        self._answers, self._now = answers, now

    def count_traffic(self, up: int = 0, down: int = 0, who: np.ndarray | None = None) -> None:
        """Nothing is sent, or nothing that is reported."""

    def sum(
        self,
        purpose: str,
        function: Callable[..., PyTree],
        own: PyTree = None,
        who: np.ndarray | None = None,
        combine: Callable[[PyTree, PyTree], PyTree] | None = None,
        arriving: bool = False,
    ) -> PyTree:
        return self._answer(("sum", purpose, combine, arriving), as_pytree(function), own=own, who=who)

    def pool(
        self, purpose: str, function: Callable[..., PyTree], own: PyTree = None, who: np.ndarray | None = None
    ) -> PyTree:
        # The result has no client axis to take apart, so the request is of a kind that no other shares.
        who = self._now.joining if who is None else who
        return self._answer(("pool", purpose, object()), as_pytree(function), own=own, who=who)

    def minimise(
        self,
        purpose: str,
        objective: Objective,
        params: PyTree,
        recipe: Recipe,
        own: PyTree = None,
        who: np.ndarray | None = None,
        label_tokens: LabelTokens | None = None,
    ) -> Any:
        tokens, probability = label_tokens or (None, None)
        return self._answer(
            ("minimise", purpose, recipe, probability), objective, own=own, who=who, params=params, tokens=tokens
        )

    def _answer(self, kind: tuple[Any, ...], shared: PyTree, who: np.ndarray | None, **by_client: PyTree) -> PyTree:
        for answer in self._answers:
            return answer
        by_client["who"] = self._now.active if who is None else who & self._now.active
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(shared)] + [
            leaf.shape[1:] for leaf in jax.tree.leaves(by_client)
        ]
        raise _Unanswered((self._now.number, jax.tree.structure((shared, by_client)), shapes, *kind), shared, by_client)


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


def _own_function(backbone: "Backbone", own: PyTree, batch: Batch) -> PyTree:
    return own[0](backbone, own[1], batch)


def play_together(
    players: dict[int, Player], clients_in: Callable[[Round], Clients], timeline: Timeline
) -> dict[int, Any]:
    """What each player's `play` returns. `timeline` is that of all players' clients together."""
    answers: dict[int, list[PyTree]] = {key: [] for key in players}
    outcomes: dict[int, Any] = {}
    requests: dict[int, _Unanswered] = {}
    while len(outcomes) < len(players):
        for key in players.keys() - outcomes.keys() - requests.keys():
            try:
                outcomes[key] = players[key].play(partial(_Replay, iter(answers[key])))
            except _Unanswered as request:
                requests[key] = request.with_traceback(None)
        if requests:
            # The phase that ends comes first, while its images are still at hand.
            kind = requests[min(requests, key=lambda key: (requests[key].kind[0], len(answers[key]), key))].kind
            alike = [key for key in sorted(requests) if requests[key].kind == kind]
            result = _serve(
                [(players[key].clients, requests.pop(key)) for key in alike],
                clients_in(timeline.round(kind[0])),
                timeline.clients,
            )
            for key in alike:
                answers[key].append(result if kind[3] == "pool" else take(result, players[key].clients))
    return outcomes


def _serve(requests: list[tuple[np.ndarray, _Unanswered]], clients: Clients, client_count: int) -> PyTree:
    def for_each_client(rows: np.ndarray, request: _Unanswered) -> PyTree:
        shared = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (len(rows), *np.shape(leaf))), request.shared)
        return request.by_client | {"own": (shared, request.by_client["own"])}

    def spread(*parts: Array) -> np.ndarray:
        joined = np.zeros((client_count, *parts[0].shape[1:]), parts[0].dtype)
        joined[np.concatenate([rows for rows, _ in requests])] = np.concatenate(parts)
        return joined

    joined = jax.tree.map(spread, *(for_each_client(*request) for request in requests))
    operation, purpose, *options = requests[0][1].kind[3:]
    if operation == "pool":
        return clients.pool(purpose, _own_function, joined["own"], joined["who"])
    if operation == "sum":
        return clients.sum(purpose, _own_function, joined["own"], joined["who"], *options)
    recipe, probability = options
    tokens = None if probability is None else LabelTokens(joined["tokens"], probability)
    return clients.minimise(purpose, _OwnObjective(), joined["params"], recipe, joined["own"], joined["who"], tokens)
