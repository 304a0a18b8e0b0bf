"""Lets several independent federations share the engine's operations, so that their clients are vmapped together.

Methods are pure, so no threads are needed. Each federation's round runs until it asks for an operation. The requests
are joined along the client axis and answered at once, and each round is replayed with its answers so far.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from c2prompt_jax.arrays import Array, PyTree, take
from c2prompt_jax.methods.interface import Batch, Clients, LabelTokens, Objective, Recipe, Round, pytree

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


class Member(NamedTuple):
    clients: np.ndarray  # Its clients' numbers among all members' clients.
    play: Callable[[Callable[[Round], Clients]], Any]


class _Unanswered(Exception):  # noqa: N818
    def __init__(self, kind: tuple[Any, ...], shared: PyTree, by_client: dict[str, PyTree]) -> None:
        self.kind, self.shared, self.by_client = kind, shared, by_client


class _Replay:
    """Implements `methods.interface.Clients` from a list of answers."""

    def __init__(self, answers: Any, now: Round) -> None:
        self._answers, self._active = answers, now.active

    def count_traffic(self, up: int = 0, down: int = 0, who: np.ndarray | None = None) -> None:
        """Reference runs send nothing that is reported."""

    def sum(
        self,
        purpose: str,
        function: Callable[..., PyTree],
        own: PyTree = None,
        who: np.ndarray | None = None,
        combine: Callable[[PyTree, PyTree], PyTree] | None = None,
    ) -> PyTree:
        shared = function if isinstance(function, jax.tree_util.Partial) else jax.tree_util.Partial(function)
        return self._answer(("sum", purpose, combine), shared, own=own, who=who)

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
        raise _Unanswered(kind, shared, by_client | {"who": self._active if who is None else who})


@pytree
class _OwnObjective(Objective):
    """Delegates to an objective that each client brings as part of `own`."""

    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> Any:
        return own[0].terms(backbone, params, own[1], batch)

    def weights(self, own: PyTree, labels: Array, mask: Array) -> Any:
        return own[0].weights(own[1], labels, mask)

    def teach(self, backbone: "Backbone", start: PyTree, own: PyTree, batch: Batch) -> Any:
        return own[0].teach(backbone, start, own[1], batch)


def _own_function(backbone: "Backbone", own: PyTree, batch: Batch) -> PyTree:
    return own[0](backbone, own[1], batch)


def play_together(members: dict[int, Member], clients: Clients, client_count: int) -> dict[int, Any]:
    """What each member's `play` returns."""
    answers: dict[int, list[PyTree]] = {key: [] for key in members}
    outcomes: dict[int, Any] = {}
    while len(outcomes) < len(members):
        requests = {}
        for key in members.keys() - outcomes.keys():
            replayed = iter(answers[key])
            try:
                outcomes[key] = members[key].play(lambda now, replayed=replayed: _Replay(replayed, now))  # type: ignore[misc]
            except _Unanswered as request:
                requests[key] = request.with_traceback(None)
        if requests:
            alike = {key: request for key, request in requests.items() if request.kind == requests[min(requests)].kind}
            result = _serve([(members[key].clients, alike[key]) for key in sorted(alike)], clients, client_count)
            for key in alike:
                answers[key].append(take(result, members[key].clients))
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
    operation, purpose, *options = requests[0][1].kind
    if operation == "sum":
        return clients.sum(purpose, _own_function, joined["own"], joined["who"], *options)
    recipe, probability = options
    tokens = None if probability is None else LabelTokens(joined["tokens"], probability)
    return clients.minimise(purpose, _OwnObjective(), joined["params"], recipe, joined["own"], joined["who"], tokens)
