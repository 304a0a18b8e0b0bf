"""The three values of `federation.mode`: a federation, and the two bounds that it is measured between."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import jax
import numpy as np

from c2prompt_jax import methods
from c2prompt_jax.backbone.loading import Weights
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import filled, personalised
from c2prompt_jax.base.arrays import Array, PyTree, named_leaves, used_inputs
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import FederationSettings, Settings
from c2prompt_jax.federation import lockstep
from c2prompt_jax.federation.server import Outcome, Server
from c2prompt_jax.federation.state import RunState, joined, separated
from c2prompt_jax.inference.trained import TrainedModel
from c2prompt_jax.methods import Federation, Memory, Method
from c2prompt_jax.methods.mahalanobis import WithMahalanobis
from c2prompt_jax.methods.registry import class_to_run
from c2prompt_jax.methods.requests import Backend
from c2prompt_jax.scenarios.plan import Plan, Task, join, no_rows
from c2prompt_jax.scenarios.timeline import Timeline


@dataclass(frozen=True)
class SubFederation:
    """One of the federations that a run trains. There are several only if each client is alone."""

    method: Method
    timeline: Timeline
    own_tasks: np.ndarray  # [J, T] by phase, the task of `timeline` that last trained each of the run's, or -1
    client: int | None = None  # If it is one client alone.

    def model(self, state: RunState, personal: bool) -> TrainedModel:
        """With `personal`, any personal model of its only client takes the place of the server's."""
        now = self.timeline.round(state.rounds_done - 1)
        if personal and (own := self.method.personal_predictor(state.method, now)) is not None:
            predictor = personalised(own, state.clients, 0)
        else:
            predictor = self.method.predictor(state.method, now)
        if any(isinstance(leaf, Memory) for leaf in jax.tree.leaves(predictor)):
            raise C2PromptError(
                "The server's predictor cannot read a client's Memory. Give that as personal_predictor."
            )
        return TrainedModel(predictor, self.timeline, now.number, self.own_tasks[now.phase], self.client)


@dataclass(frozen=True)
class Federated:
    """One server and its clients. The bounds change what differs from that."""

    settings: Settings
    timeline: Timeline
    backbone: Backbone
    stable_slots: bool = True
    client_backbones: tuple[Backbone, ...] = ()

    bound_description = ""  # Empty for a real federation.
    aggregates = True  # Whether clients deliver updates to one server.

    @classmethod
    def participation(cls, settings: Settings) -> FederationSettings:
        """Sampling, dropout and faults, which are all off in the central and alone modes."""
        return FederationSettings() if cls.bound_description else settings.federation

    @cached_property
    def members(self) -> list[SubFederation]:
        return [self._member(self.timeline, np.arange(len(self.timeline.tasks)), self.timeline.running)]

    @cached_property
    def method(self) -> Method:
        """The method, sized for every client that trains."""
        return self.members[0].method

    def build_method(self, timeline: Timeline) -> Method:
        federation = Federation.of(timeline, self.settings, self.backbone, self.stable_slots)
        federation = replace(federation, client_backbones=self.client_backbones)
        method = class_to_run(self.settings.method.name, federation.is_private)(self.settings.method, federation)
        return WithMahalanobis(method) if self.settings.evaluation.novelty == "mahalanobis" else method

    def trained_plan(self, plan: Plan) -> Plan:
        """Who really trains on what. Testing always follows `plan`."""
        return plan

    def joined(self, states: list[RunState]) -> RunState:
        """The run's state, from one for each member."""
        return states[0]

    def separated(self, state: RunState) -> list[RunState]:
        return [state]

    def play(
        self, servers: list[Server], state: RunState, backend: Backend, journal: Journal
    ) -> tuple[RunState, Outcome]:
        return servers[0].play(state, backend, journal)

    def models(self, state: RunState) -> list[TrainedModel]:
        """After the state's last round. A client alone has no model before it has had an image."""
        return [filled(model, state.clients) for model in self.models_to_test(state)]

    def models_to_test(self, state: RunState) -> list[TrainedModel]:
        """Likewise, with `Memory` in the place of what clients keep."""
        number = state.rounds_done - 1
        if self.members[0].method.has_client_models:
            return list(self._client_models(state))
        pairs, phase = zip(self.members, self.separated(state), strict=True), number // self.timeline.rounds_per_phase
        return [
            member.model(own, bool(self.bound_description))
            for member, own in pairs
            if member.own_tasks[phase].max() >= 0
        ]

    def personal_predictor(self, state: RunState) -> methods.Predictor | None:
        """With `Memory` in it. None under a bound, whose models are already its clients' own."""
        now = self.timeline.round(state.rounds_done - 1)
        return None if self.bound_description else self.method.personal_predictor(state.method, now)

    def models_for(self, state: RunState, client: int | None) -> list[TrainedModel]:
        """`models` and, if the method gives clients models of their own, that of `client`."""
        models = self.models(state)
        if client is None or (personal := self.personal_predictor(state)) is None:
            return models
        if client not in range(self.timeline.clients):
            raise C2PromptError(f"`client` must be from 0 to {self.timeline.clients - 1}, but is {client!r}.")
        if state.clients is None:
            raise C2PromptError("An export holds nothing of a client's memory. Load the work directory instead.")
        return [*models, models[0]._replace(predictor=personalised(personal, state.clients, client), client=client)]

    def require_shared_model(self, state: RunState) -> None:
        """For an export, which holds nothing of a client's memory."""
        member, own = self.members[0], self.separated(state)[0]
        now = member.timeline.round(own.rounds_done - 1)
        if member.method.has_client_models or (
            self.bound_description and member.method.personal_predictor(own.method, now)
        ):
            raise C2PromptError(
                "This run's model is in a client's memory, which is never exported. Load the run itself."
            )

    def arrays_to_predict(self, state: RunState) -> dict[str, Array]:
        """By name, the arrays of the server's state that its predictors are made from."""

        def predictors(own: PyTree) -> PyTree:
            return [each.predictor for each in self.models(state._replace(method=own))]

        is_used = used_inputs(jax.make_jaxpr(predictors)(state.method))
        return dict(compress(named_leaves(state.method).items(), is_used))

    def matrices(self, state: RunState) -> dict[str, Array]:
        return self.method.matrices(state.method) if self.aggregates else {}

    def _client_models(self, state: RunState) -> Iterator[TrainedModel]:
        """Of each client that has had labelled images, for the tasks that it has had."""
        now, own_tasks = (
            self.timeline.round(state.rounds_done - 1),
            np.full((self.timeline.clients, len(self.timeline.tasks)), -1),
        )
        for index, task in enumerate(self.timeline.tasks):
            for client, (first, _), counts in zip(task.clients, task.client_spans, task.train_counts, strict=True):
                own_tasks[client, index] = index if first <= now.phase and any(counts) else -1
        for client in np.flatnonzero(own_tasks.max(1) >= 0).tolist():
            predictor = self.method.client_predictor(state.method, now, client)
            yield TrainedModel(predictor, self.timeline, now.number, own_tasks[client], client)

    def _member(
        self, timeline: Timeline, tasks: np.ndarray, running: np.ndarray, client: int | None = None
    ) -> SubFederation:
        return SubFederation(
            self.build_method(timeline), timeline, np.maximum.accumulate(np.where(running, tasks, -1)), client
        )


class Central(Federated):
    bound_description = "all images at one client"

    @cached_property
    def members(self) -> list[SubFederation]:
        running = self.timeline.running
        return [self._member(self.timeline.pooled(), running.any(1).cumsum()[:, None] - 1, running)]

    def trained_plan(self, plan: Plan) -> Plan:
        """In each phase the client has every running image, with those that it already had at the end."""
        tasks = []
        for outline in self.members[0].timeline.tasks:
            phase = outline.first_phase
            running = [plan.holdings[index] for index in plan.holdings_in(phase).values()]
            arriving = join([holding.rows for holding in running if holding.first_phase == phase])
            carried = join([holding.rows for holding in running if holding.first_phase < phase])
            rows = join([arriving, carried])
            tasks.append(Task(tuple(outline.classes), phase, phase, {0: rows}, no_rows(), carried=len(carried)))
        return replace(plan, tasks=tuple(tasks), clients=1)


class Isolated(Federated):
    """A federation of one for each client. The parts of the run's state are lists of theirs."""

    bound_description = "each client alone, with nothing shared"
    aggregates = False

    @cached_property
    def members(self) -> list[SubFederation]:
        tasks = np.arange(len(self.timeline.tasks))
        alone = {client: self.timeline.of_client(client) for client in range(self.timeline.clients)}
        return [self._member(own, tasks, own.running, client) for client, own in alone.items() if own.running.any()]

    @cached_property
    def method(self) -> Method:
        return self.build_method(self.timeline)

    def joined(self, states: list[RunState]) -> RunState:
        return joined(states)

    def separated(self, state: RunState) -> list[RunState]:
        return separated(state)

    def play(
        self, servers: list[Server], state: RunState, backend: Backend, journal: Journal
    ) -> tuple[RunState, Outcome]:
        """Nothing is sent, so the journal gets no traffic."""
        players = [
            lockstep.FederationRound(np.array([member.client]), partial(server.play, own, journal=Journal()))
            for member, server, own in zip(self.members, servers, separated(state), strict=True)
        ]
        return joined([own for own, _ in lockstep.play_together(players, backend, self.timeline)]), Outcome()


MODES: dict[str, type[Federated]] = {"federated": Federated, "central": Central, "alone": Isolated}


def mode_of(settings: Settings, timeline: Timeline, weights: Weights, stable_slots: bool = True) -> Federated:
    client_backbones = tuple(each.backbone for each in weights.by_client)
    return MODES[settings.federation.mode](settings, timeline, weights.backbone, stable_slots, client_backbones)


def require_federated(modes: list[str], what: str) -> None:
    if any(MODES[mode].bound_description for mode in modes):
        raise C2PromptError(f"{what} need federation.mode=federated.")
