"""The loop of `run`, in the user's hands."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from c2prompt_jax.aggregation.interface import Aggregator
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.inference.model import Model
from c2prompt_jax.runner.engine import Engine, RoundLog
from c2prompt_jax.runner.experiment import Data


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

    def init(self) -> RunState:
        """The state before the first round, or that of the config's `origin`."""
        return self._engine.init()

    def round(self, state: RunState) -> tuple[RunState, RoundLog]:
        """Plays the next round."""
        return self._engine.round(state)

    def evaluate(self, state: RunState) -> dict[str, dict[str, Any]]:
        """Scores by name: `test`, any `validation` and `held_out`, and the first two again as `..._task_free`.

        A score has `accuracy` and `balanced_accuracy` by task, None before its start, and `pooled_accuracy`.
        That of `held_out` has one `accuracy`.
        """
        return self._engine.evaluate(state)

    def model(self, state: RunState, client: int | None = None) -> Model:
        """The model of a state, as `load` gives it."""
        return self._engine.model(state, client)
