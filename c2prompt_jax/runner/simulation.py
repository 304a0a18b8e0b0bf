"""The loop of `run`, in the user's hands."""

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax.aggregation.interface import Aggregator
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.inference.model import Model
from c2prompt_jax.runner.engine import Engine, RoundLog
from c2prompt_jax.runner.experiment import Data

_STATES_KEPT = 16


class Simulation:
    """The steps that `run` takes, with its arguments. Nothing is printed, and only the cache is written.

    A step returns a new state and leaves the old one as it is, so a round can be played again.

    Attributes:
        rounds: How many the experiment has.
        rounds_per_phase: `run` evaluates after every so many.
    """

    def __init__(
        self, config: ConfigDict | Mapping[str, Any], aggregator: Aggregator | None = None, *, data: Data = None
    ) -> None:
        self._engine = Engine.of(config, aggregator, data)
        self.rounds, self.rounds_per_phase = self._engine.rounds, self._engine.rounds_per_phase
        self._recent = _RecentStates()

    def init(self) -> RunState:
        """The state before the first round, or that of the config's `origin`."""
        return self._recent.note(self._engine.init())

    def round(self, state: RunState) -> tuple[RunState, RoundLog]:
        """Plays the next round."""
        state, log = self._engine.round(self._recent.completed(state))
        return self._recent.note(state), log

    def evaluate(self, state: RunState) -> dict[str, dict[str, Any]]:
        """Scores by name: `test`, and any `validation` and `held_out`.

        The first two may come again as `..._task_free` or, where the task is not given, as `..._within_task`.
        A score has `accuracy` and `balanced_accuracy` by task, None before its start, and `pooled_accuracy`.
        `test` and `validation` also have `client_accuracy`, by client.
        That of `held_out` has one `accuracy`.
        """
        return self._engine.evaluate(self._recent.completed(state))

    def model(self, state: RunState, client: int | None = None) -> Model:
        """The model of a state, as `load` gives it."""
        return self._engine.model(self._recent.completed(state), client)


class _RecentStates:
    """Finds the clients' memory for a state that a program has rebuilt from the server's three parts."""

    def __init__(self) -> None:
        self._states: deque[tuple[int, list[weakref.ref[Any]], PyTree]] = deque(maxlen=_STATES_KEPT)

    def note(self, state: RunState) -> RunState:
        if jax.tree.leaves(state.clients):
            arrays = [leaf for leaf in jax.tree.leaves(state.method) if isinstance(leaf, jax.Array | np.ndarray)]
            self._states.append((state.rounds_done, list(map(weakref.ref, arrays)), state.clients))
        return state

    def completed(self, state: RunState) -> RunState:
        """With the memory of the state of the same round that it shares the most arrays with."""
        if state.clients is not None or not self._states:
            return state
        own = set(map(id, jax.tree.leaves(state.method)))
        shared = [
            (sum(id(array()) in own for array in arrays), memory)
            for rounds_done, arrays, memory in self._states
            if rounds_done == state.rounds_done
        ]
        most = max((count for count, _ in shared), default=0)
        nearest = [memory for count, memory in shared if count == most]
        if not nearest or not all(jax.tree.all(jax.tree.map(np.array_equal, each, nearest[0])) for each in nearest[1:]):
            raise C2PromptError("This state lacks the clients' memory. Change a state with state._replace(method=...).")
        return state._replace(clients=nearest[0])
