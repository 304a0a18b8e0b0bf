"""Who takes part: clients that join late or leave early, that sit a round out, or whose labels are wrong."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.base.settings import FederationSettings
from c2prompt_jax.scenarios.plan import Plan, Task
from c2prompt_jax.scenarios.rounds import Round


class Attendance(NamedTuple):
    sampled: np.ndarray  # [K] clients that the server sends its model to
    delivering: np.ndarray  # [K] those of them that do not drop out


def attendance(settings: FederationSettings, seed: int, number: int, active: np.ndarray) -> Attendance:
    lots, mishaps = random_for(seed, "attendance", number).uniform(size=(2, len(active)))
    drawn = np.argsort(np.where(active, lots, np.inf))[: max(1, round(settings.sample_share * active.sum()))]
    sampled = active & np.isin(np.arange(len(active)), drawn)
    return Attendance(sampled, sampled & (mishaps >= settings.dropout))


def check_clients(settings: FederationSettings, clients: int) -> None:
    for name in ("flipped_clients", "scaled_clients", "broken_clients", "backdoor_clients"):
        if (largest := max(getattr(settings, name), default=0)) >= clients:
            raise C2PromptError(f"federation.{name} includes {largest}, but the clients are 0 to {clients - 1}.")
    for name in ("join_phases", "leave_phases"):
        if (phases := getattr(settings, name)) and len(phases) != clients:
            raise C2PromptError(
                f"federation.{name} needs a phase for each of {clients} clients, but has {len(phases)}."
            )


def with_participation(plan: Plan, settings: FederationSettings, flipped: tuple[int, ...]) -> Plan:
    """A client's images go unused while it is away, and a task that nobody is there for is dropped."""
    check_clients(settings, plan.clients)
    tasks = [replace(task, flipped=frozenset(flipped)) for task in plan.tasks]
    if settings.join_phases or settings.leave_phases:
        joins = settings.join_phases or (0,) * plan.clients
        leaves = settings.leave_phases or (plan.phases,) * plan.clients
        for client, (join, leave) in enumerate(zip(joins, leaves, strict=True)):
            if join >= min(leave, plan.phases):
                raise C2PromptError(
                    f"federation.join_phases has client {client} join in phase {join}. That must be before it leaves, "
                    f"and within the phases 0 to {plan.phases - 1}."
                )
        attended = [kept for task in tasks if (kept := _attended(task, joins, leaves))]
        tasks = sorted(attended, key=lambda task: task.first_phase)
        if not tasks or tasks[0].first_phase:
            raise C2PromptError("No client has images in phase 0. Let one join then, in federation.join_phases.")
    return replace(plan, tasks=tuple(tasks))


def _attended(task: Task, joins: tuple[int, ...], leaves: tuple[int, ...]) -> Task | None:
    spans = {
        client: (max(task.first_phase, joins[client]), min(task.last_phase, leaves[client] - 1))
        for client in task.train
    }
    spans = {client: (first, last) for client, (first, last) in spans.items() if first <= last}
    if not spans:
        return None
    firsts, lasts = zip(*spans.values(), strict=True)
    train = {client: task.train[client] for client in spans}
    return replace(task, first_phase=min(firsts), last_phase=max(lasts), train=train, spans=spans)


def first_sampled(settings: FederationSettings, seed: int, now: Round, active: np.ndarray) -> np.ndarray:
    """The clients of the round `now` that no earlier round of its phase has sampled, out of the phase's `active`."""
    first = now.active.copy()
    for number in range(now.number - now.in_phase, now.number):
        if not first.any():
            break
        first &= ~attendance(settings, seed, number, active).sampled
    return first
