"""The models that a run trains: the server's, one client's with all images, or one for each client."""

from dataclasses import dataclass

import numpy as np

from c2prompt_jax import methods
from c2prompt_jax.backbone.vit import Architecture
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.inference.forward import TrainedModel
from c2prompt_jax.methods.interface import Method
from c2prompt_jax.scenarios.timeline import Timeline


@dataclass(frozen=True)
class Member:
    method: Method
    timeline: Timeline  # Its own.
    own_tasks: np.ndarray  # [J, T] the task of its own in which it last trained each of the run's, or -1
    client: int | None = None  # If it is one client alone.

    def respondent(self, state: PyTree, number: int) -> TrainedModel:
        now = self.timeline.round(number)
        predictor = self.method.predictor(state, now)
        return TrainedModel(predictor, self.timeline, number, self.own_tasks[now.phase], self.client)


def build_method(settings: Settings, timeline: Timeline, backbone: Architecture) -> Method:
    return methods.find(settings.method.name)(settings.method, timeline.federation(settings, backbone))


def members_of(settings: Settings, timeline: Timeline, backbone: Architecture) -> list[Member]:
    def member(own: Timeline, tasks: np.ndarray, running: np.ndarray, client: int | None = None) -> Member:
        latest = np.maximum.accumulate(np.where(running, tasks, -1))
        return Member(build_method(settings, own, backbone), own, latest, client)

    same_tasks = np.arange(len(timeline.tasks))
    if settings.federation.mode == "federated":
        return [member(timeline, same_tasks, timeline.running)]
    if settings.federation.mode == "central":
        return [member(timeline.pooled(), timeline.running.any(1).cumsum()[:, None] - 1, timeline.running)]
    alone = {client: timeline.of_client(client) for client in range(timeline.clients)}
    return [member(own, same_tasks, own.running, client) for client, own in alone.items() if own.running.any()]


def respondents_of(members: list[Member], state: PyTree, number: int) -> list[TrainedModel]:
    """After round `number`. A client alone has no model before it has had an image."""
    states = [state] if members[0].client is None else state
    phase = number // members[0].timeline.rounds_per_phase
    trained = [(member, own) for member, own in zip(members, states, strict=True) if member.own_tasks[phase].max() >= 0]
    return [member.respondent(own, number) for member, own in trained]
