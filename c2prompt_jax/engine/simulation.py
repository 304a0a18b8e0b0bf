"""An experiment on its devices, as three steps: `init`, `round` and `evaluate`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax

from c2prompt_jax.aggregation import Aggregator
from c2prompt_jax.arrays import PyTree
from c2prompt_jax.engine.clients import Journal, VmappedClients
from c2prompt_jax.engine.evaluation import Evaluator, Score
from c2prompt_jax.engine.execution import choose_execution
from c2prompt_jax.engine.experiment import Experiment
from c2prompt_jax.engine.rounds import Server
from c2prompt_jax.engine.shelf import Shelf
from c2prompt_jax.engine.steps import Frozen


class RunState(NamedTuple):
    rounds_done: int
    method: PyTree


class Simulation:
    def __init__(self, experiment: Experiment, aggregator: Aggregator | None = None) -> None:
        settings, data, backbone = experiment.settings, experiment.data, experiment.weights.backbone
        self.experiment, self.timeline = experiment, data.timeline
        self.federation = data.timeline.federation(settings, backbone.architecture)
        self.server = Server(experiment.method, data.timeline, aggregator)
        self.server.check_aggregator(backbone, self.federation)

        self.execution = execution = choose_execution(experiment.workload(data.plan), settings.runtime)
        prepared = backbone.prepared(execution.precision, execution.unroll, execution.remat)
        self.frozen = execution.devices.put(Frozen(prepared, experiment.method.first_block))
        self.shelf = Shelf(self.frozen, execution, data.plan, data.training_images, settings.train)
        self.evaluator = Evaluator(self.frozen, execution, data)

    def init(self) -> RunState:
        return RunState(0, self.server.method.init())

    def round(self, state: RunState, journal: Journal) -> RunState:
        clients_in = partial(VmappedClients, self.shelf, self.federation, journal=journal)
        method_state, journal.diagnostics = self.server.play(state.method, state.rounds_done, clients_in)
        return RunState(state.rounds_done + 1, jax.block_until_ready(method_state))

    def evaluate(self, state: RunState, report: Callable[[float], None] = lambda share: None) -> dict[str, Score]:
        now = self.timeline.round(state.rounds_done - 1)
        predictor = self.server.method.predictor(state.method, now)
        return self.evaluator.scores(predictor, now, self.experiment.settings.evaluation.task_free, report)
