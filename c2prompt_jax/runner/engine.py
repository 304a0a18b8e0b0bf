"""An experiment on its devices, as three steps: `init`, `round` and `evaluate`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.aggregation.interface import Aggregator, as_rule
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.vmap.backend import VmappedClients
from c2prompt_jax.backends.vmap.device_cache import DeviceCache
from c2prompt_jax.backends.vmap.evaluation import Evaluator, Score
from c2prompt_jax.backends.vmap.features import FrozenFeatures
from c2prompt_jax.backends.vmap.planner import choose_execution
from c2prompt_jax.backends.vmap.steps import Frozen
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import join_hosts, plain_failures, release_compiled_programs, use_compilation_cache
from c2prompt_jax.base.settings import FederationSettings
from c2prompt_jax.config.fingerprints import describe_choice
from c2prompt_jax.federation.isolated import IsolatedClients
from c2prompt_jax.federation.modes import respondents_of
from c2prompt_jax.federation.server import ClientsIn, Record, RunState, Server
from c2prompt_jax.inference.forward import TrainedModel
from c2prompt_jax.inference.model import Inputs, Model
from c2prompt_jax.runner.experiment import Data, Experiment, prepare_experiment, settings_for
from c2prompt_jax.runner.origin import Origin
from c2prompt_jax.runner.results import History, plain
from c2prompt_jax.scenarios.plan import join


@dataclass(frozen=True)
class RoundLog:
    """What happened in a round.

    Attributes:
        summary: Its entry in `results.json`: the loss, bytes, clients and the rule's diagnostics.
        losses: Its lines of `losses.jsonl`, with every step's loss.
        uploads: What the rule was given. None if nobody trained, or every client is alone.
        weights: The rule's diagnostic of that name, if it has at most 128 rows.
    """

    summary: dict[str, Any]
    losses: list[dict[str, Any]] = field(repr=False)
    uploads: Uploads | None = field(repr=False)
    weights: np.ndarray | None = field(repr=False)
    _record: Record | None = field(repr=False)


class Engine:
    """The steps that `run` and `Simulation` are made of. Nothing goes to the devices until a step needs it."""

    def __init__(self, experiment: Experiment, origin: Origin | None = None) -> None:
        release_compiled_programs()
        settings, self._origin = experiment.settings, origin
        self.experiment, self.timeline = experiment, experiment.data.timeline
        self.rounds, self.rounds_per_phase = self.timeline.rounds, self.timeline.rounds_per_phase
        self.federation = experiment.method.federation
        self.execution = choose_execution(experiment.workload(experiment.trained_plan), settings.runtime)

        self.rule_description, chosen = describe_choice(settings.aggregator), settings.aggregator.build()
        # A copy is compiled anew, so it sees any value of the user's that has changed since an earlier run.
        rule = chosen and replace(as_rule(chosen))
        participation = settings.federation if settings.federation.mode == "federated" else FederationSettings()
        self._servers = [
            Server(
                member.method,
                member.timeline,
                experiment.weights.backbone,
                rule or as_rule(member.method.aggregator),
                participation,
            )
            for member in experiment.members
        ]
        clients = [member.client for member in experiment.members if member.client is not None]
        self.arrangement = (
            IsolatedClients(dict(zip(clients, self._servers, strict=True)), self.timeline) if clients else self.server
        )

    @classmethod
    def of(
        cls, config: ConfigDict | Mapping[str, Any], aggregator: Aggregator | None = None, data: Data = None
    ) -> "Engine":
        settings = settings_for(config, aggregator, data)
        join_hosts(settings.runtime)
        with plain_failures():
            use_compilation_cache(settings.runtime)
            origin = Origin.of(settings)
            lineage, pins = (origin.lineage, origin.pins) if origin else (None, None)
            return cls(prepare_experiment(settings, data, pins, lineage), origin)

    def init(self) -> RunState:
        return self.start()[0]

    def round(
        self, state: RunState, on_progress: Callable[[str, float], None] | None = None
    ) -> tuple[RunState, RoundLog]:
        if state.rounds_done >= self.rounds:
            raise C2PromptError(f"All {self.rounds} rounds have been played.")
        journal = Journal(on_progress) if on_progress else Journal()
        with plain_failures():
            next_state, outcome = self.arrangement.play(state, self.clients_in(journal))
            jax.block_until_ready(next_state)
        weights = outcome.diagnostics.pop("weights", None)
        summary = {
            "round": state.rounds_done,
            **journal.summary(),
            "clients": [] if outcome.uploads is None else np.flatnonzero(outcome.uploads.active).tolist(),
            "left_out": outcome.left_out,
            "diagnostics": plain(outcome.diagnostics),
        }
        weights = None if weights is None else np.asarray(weights)
        return next_state, RoundLog(summary, journal.losses, outcome.uploads, weights, outcome.record)

    def evaluate(self, state: RunState, on_progress: Callable[[float], None] = lambda share: None) -> dict[str, Score]:
        with plain_failures():
            task_free = self.experiment.settings.evaluation.task_free
            return self.evaluator.scores(self._respondents(state), task_free, on_progress)

    def model(self, state: RunState, client: int | None = None) -> Model:
        data = self.experiment.data
        inputs = Inputs(data.centre, self.experiment.settings.data.pixel_range, data.has_colour)
        return Model(self.frozen, self._respondents(state), self.timeline, inputs, client)

    def score(self, state: RunState, split: str) -> Score:
        return self.evaluator.split_scores(self._respondents(state), split, task_free=False)[split]

    def start(self) -> tuple[RunState, History]:
        fresh = self.arrangement.init()
        return (
            self._origin.inherit(self.experiment, fresh, self.rule_description) if self._origin else (fresh, History())
        )

    def fill_features(self, first_phase: int = 0) -> int:
        """Caches the queries that the phases from `first_phase` on will ask for. Returns how many were new."""
        plan, holdings = self.experiment.data.plan, self.experiment.trained_plan.holdings
        tested = plan.tested if self.experiment.settings.evaluation.test else [task.validation for task in plan.tasks]
        if "query" not in self.execution.kept:
            return self.features.fill([join(tested)])
        trained = join([holding.rows for holding in holdings if holding.last_phase >= first_phase])
        return self.features.fill([join([trained, *tested]), trained][: self.execution.views])

    def clients_in(self, journal: Journal) -> ClientsIn:
        return partial(VmappedClients, self.device_cache, self.federation, journal=journal)

    @property
    def server(self) -> Server:
        """The only one, or the first client's if each is alone."""
        return self._servers[0]

    @cached_property
    def frozen(self) -> Frozen:
        run = self.execution
        prepared = self.experiment.weights.backbone.prepared(run.precision, run.unroll, run.remat)
        frozen: Frozen = run.devices.put(Frozen(prepared, self.experiment.method.first_block))
        return frozen

    @cached_property
    def features(self) -> FrozenFeatures:
        return FrozenFeatures(self.frozen.backbone, self.execution, self.experiment)

    @cached_property
    def device_cache(self) -> DeviceCache:
        images, train = self.experiment.data.training_images, self.experiment.settings.train
        return DeviceCache(self.frozen, self.execution, self.experiment.trained_plan, images, train, self.features)

    @cached_property
    def evaluator(self) -> Evaluator:
        tests = self.experiment.settings.evaluation.test
        return Evaluator(self.frozen, self.execution, self.experiment.data, self.features, tests)

    def _respondents(self, state: RunState) -> list[TrainedModel]:
        if not state.rounds_done:
            raise C2PromptError("There is no model before the first round. Play one with `round`.")
        return respondents_of(self.experiment.members, state.method, state.rounds_done - 1)
