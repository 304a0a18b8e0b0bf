"""An experiment on its devices, as three steps: `init`, `round` and `evaluate`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import jax
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.aggregation.interface import Aggregator, as_rule
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import WithMemory
from c2prompt_jax.backends.vmap.attention_choice import choose_attention
from c2prompt_jax.backends.vmap.backend import VmapBackend
from c2prompt_jax.backends.vmap.device_cache import DeviceCache
from c2prompt_jax.backends.vmap.evaluation import Evaluator
from c2prompt_jax.backends.vmap.features import FrozenFeatures
from c2prompt_jax.backends.vmap.planner import choose_execution
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import join_hosts, plain_failures, release_compiled_programs, use_compilation_cache
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.config.fingerprints import describe_choice
from c2prompt_jax.equations.drift import Drift
from c2prompt_jax.federation.privacy import refusals
from c2prompt_jax.federation.privacy.mechanisms import WithPrivacy
from c2prompt_jax.federation.server import Outcome, Server
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.inference.forward import Frozen
from c2prompt_jax.inference.model import Inputs, Model
from c2prompt_jax.inference.scores import Evaluation, Score
from c2prompt_jax.methods.backbone_change import measure_drift
from c2prompt_jax.methods.registry import is_users
from c2prompt_jax.methods.requests import Backend, Evaluate
from c2prompt_jax.runner import display
from c2prompt_jax.runner.experiment import Data, Experiment, prepare_experiment, settings_for
from c2prompt_jax.runner.origin import Origin, inheritance
from c2prompt_jax.scenarios.plan import join
from c2prompt_jax.store.results import History, plain

OnProgress = Callable[[str, float], None]  # Is told a request's purpose, and the share of it that is done.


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
    _outcome: Outcome = field(repr=False)


class Engine:
    """The steps that `run`, `Simulation` and `Recording` take. Nothing goes to the devices until a step needs it."""

    with_memory: ClassVar[type[WithMemory]] = WithMemory

    def __init__(self, experiment: Experiment, origin: Origin | None = None) -> None:
        release_compiled_programs()
        settings, self._origin = experiment.settings, origin
        self.experiment, self.timeline, self.mode = experiment, experiment.data.timeline, experiment.mode
        self.rounds, self.rounds_per_phase = self.timeline.rounds, self.timeline.rounds_per_phase
        self.federation = self.mode.method.federation

        self.rule_description, chosen = describe_choice(settings.aggregator), settings.aggregator.build()
        # A copy is compiled anew, so it sees any value of the user's that has changed since an earlier run.
        rule, participation = chosen and replace(as_rule(chosen)), self.mode.participation(settings)
        self.servers = [
            Server(member.method, member.timeline, rule, participation, with_memory=self.with_memory)
            for member in self.mode.members
        ]

        self._released = set[int]()
        if experiment.releases:
            refusals.check_requests(self.server, self.guarded, experiment.releases[-1].rounds[0])

        self._plan_execution()

    def _plan_execution(self) -> None:
        experiment, settings, rule = self.experiment, self.experiment.settings, self.server.chosen_rule
        run = choose_execution(experiment.workload(experiment.trained_plan), settings.runtime)
        shape = experiment.weights.backbone.architecture
        has_users_code = is_users(settings.method.name) or bool(rule and (rule.requests or rule.penalties))
        kernel, self.attention_choice = choose_attention(
            settings.runtime.attention, shape, run.precision, run.devices, has_users_code
        )
        # Users' code may take a forward-mode derivative, which the CPU's own products lack.
        cpu_products = run.precision == "bfloat16" and jax.default_backend() == "cpu" and not has_users_code
        # Users' code might read the padding, too. On a CPU, the padding would cost more than the compiling saved.
        pads_to_variant = jax.default_backend() != "cpu" and not has_users_code
        self.execution = replace(run, attention=kernel, cpu_products=cpu_products, pads_to_variant=pads_to_variant)

    @classmethod
    def of(
        cls, config: ConfigDict | Mapping[str, Any], aggregator: Aggregator | None = None, data: Data = None
    ) -> "Engine":
        settings = settings_for(config, aggregator, data)
        join_hosts(settings.runtime)
        with plain_failures():
            return cls.assemble(settings, data, Origin.of(settings))

    @classmethod
    def assemble(
        cls, settings: Settings, data: Data, origin: Origin | None = None, stored: Mapping[str, Any] | None = None
    ) -> "Engine":
        """Loads the weights and the data. `stored` is the manifest of the run itself, if it was started before."""
        if "sites" in (stored or (origin.manifest if origin else {})):
            raise C2PromptError(
                "That run was trained at real sites, which have its images. It cannot be replayed or audited here, "
                "and only `flwr run` resumes or continues it."
            )
        use_compilation_cache(settings.runtime)
        return cls(prepare_experiment(settings, data, *inheritance(settings, origin, stored)), origin)

    def blank_state(self) -> RunState:
        return self.mode.joined([server.init() for server in self.servers])

    def start(self) -> tuple[RunState, History]:
        """What the first round to be played starts from: the origin's state and history, if there is one."""
        blank = self.blank_state()
        if not self._origin:
            return blank, History()
        journal, first = Journal(), self.timeline.round(self._origin.rounds_done)

        def drift_from(old_backbone: Backbone) -> Drift:
            backend = WithMemory(self.backend(journal), blank.clients)
            return measure_drift(old_backbone, first, self.server.all_clients(backend, journal, first))

        state, history = self._origin.inherit(self.experiment, blank, self.rule_description, drift_from)
        history.rounds[-1]["bytes_up"] += journal.bytes_up
        return state, history

    def init(self) -> RunState:
        return self.start()[0]

    def round(self, state: RunState, on_progress: OnProgress | None = None) -> tuple[RunState, RoundLog]:
        if state.rounds_done >= self.rounds:
            raise C2PromptError(f"All {self.rounds} rounds have been played.")
        journal = Journal(on_progress) if on_progress else Journal()
        with plain_failures():
            next_state, outcome = self.mode.play(self.servers, state, self.backend(journal), journal)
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
        return next_state, RoundLog(summary, journal.losses, outcome.uploads, weights, outcome)

    def evaluate(self, state: RunState) -> dict[str, Score]:
        return self.evaluation(state).scores

    def evaluation(
        self, state: RunState, on_progress: OnProgress | None = None, split: str | None = None
    ) -> Evaluation:
        """Evaluates every split, or only `split` and without the task-free pass."""
        _require_trained(state)
        everyone, personal = np.ones(self.timeline.clients, bool), self.mode.personal_predictor(state)
        settings = self.experiment.settings.evaluation
        detects = settings.novelty is not None and split is None
        ends_without_task = state.rounds_done == self.rounds and (settings.task_free or not self.timeline.task_known)
        request = Evaluate(
            purpose="testing",
            now=self.timeline.round(state.rounds_done - 1),
            who=everyone,
            unlabelled=~everyone,
            models=self.mode.models_to_test(state),
            task_free=settings.task_free and split is None,
            personal=personal,
            split=split,
            detects=detects,
            known_share=settings.known_share if detects or (ends_without_task and split is None) else None,
        )
        backend = self.backend(Journal(on_progress) if on_progress else Journal())
        with plain_failures():
            evaluation: Evaluation = self.with_memory(backend, state.clients).answer(request).values
        return evaluation

    def model(self, state: RunState, client: int | None = None) -> Model:
        _require_trained(state)
        data = self.experiment.data
        inputs = Inputs(data.centre, self.experiment.settings.data.pixel_range, data.has_colour)
        models, share = self.mode.models_for(state, client), self.experiment.settings.evaluation.known_share
        return Model(
            self.frozen, models, self.timeline, inputs, client, lambda model: self.evaluator.thresholds([model], share)
        )

    def fill_features(self, first_phase: int = 0) -> int:
        """Caches the queries that the phases from `first_phase` on will ask for. Returns how many were new."""
        plan, holdings = self.experiment.data.plan, self.experiment.trained_plan.holdings
        tested = plan.tested if self.experiment.settings.evaluation.test else [task.validation for task in plan.tasks]
        cached = self.experiment.settings.train.cached_queries
        if not cached or "query" not in self.execution.kept:
            return self.features.fill([join(tested)])
        trained = join([holding.rows for holding in holdings if holding.last_phase >= first_phase])
        return self.features.fill([join([trained, *tested]), trained][:cached])

    def backend(self, journal: Journal) -> Backend:
        if self.experiment.releases:  # The clients' losses and progress go to a journal that nobody reads.
            journal = Journal()
        return self.guarded(self.clients(journal), self._released)

    def clients(self, journal: Journal) -> Backend:
        return VmapBackend(self.device_cache, self.evaluator, self.federation, journal)

    def guarded(self, backend: Backend, released: set[int] | None = None) -> Backend:
        """In a private run, a backend that lets through only the noisy sums of the rounds that are not `released`."""
        experiment, released = self.experiment, set() if released is None else released
        if not experiment.releases:
            return backend
        held = experiment.data.held_timeline
        return WithPrivacy(backend, experiment.settings.privacy, experiment.releases[-1], held, released)

    def show_plan(self) -> None:
        display.show_devices(self.experiment, self.execution, self.attention_choice)
        display.show_plan(self.experiment)

    def hardware(self) -> dict[str, Any]:
        """What the clients ran on, for the results."""
        return {
            "devices": [device.device_kind for device in self.execution.devices.mesh.devices.flat],
            "precision": self.execution.precision,
            "attention": "fused" if self.execution.attention.platform else "plain",
        }

    def sites_report(self, history: History) -> dict[str, Any] | None:
        """Of a run at real sites."""
        return None

    @property
    def server(self) -> Server:
        """The only server, or the first client's if each is alone."""
        return self.servers[0]

    @cached_property
    def frozen(self) -> Frozen:
        prepared = self.execution.prepare(self.experiment.weights.backbone)
        frozen: Frozen = self.execution.devices.put(Frozen(prepared, self.mode.method.first_block))
        return frozen

    @cached_property
    def features(self) -> FrozenFeatures:
        experiment = self.experiment
        return FrozenFeatures(
            self.frozen.backbone, self.execution, experiment.settings, experiment.weights, experiment.data
        )

    @cached_property
    def device_cache(self) -> DeviceCache:
        data, settings = self.experiment.data, self.experiment.settings
        return DeviceCache(self.frozen, self.execution, self.experiment.trained_plan, data, settings, self.features)

    @cached_property
    def evaluator(self) -> Evaluator:
        tests = self.experiment.settings.evaluation.test
        return Evaluator(self.frozen, self.execution, self.experiment.data, self.features, tests)


def _require_trained(state: RunState) -> None:
    if not state.rounds_done:
        raise C2PromptError("There is no model before the first round. Play one with `round`.")
