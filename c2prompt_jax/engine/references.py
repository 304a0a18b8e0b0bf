"""Trains every task alone with the run's own method, for forward and combined transfer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from c2prompt_jax.arrays import PyTree
from c2prompt_jax.engine.checkpoints import Checkpoints
from c2prompt_jax.engine.clients import Journal, VmappedClients
from c2prompt_jax.engine.execution import choose_execution
from c2prompt_jax.engine.experiment import build_method
from c2prompt_jax.engine.lockstep import Member, play_together
from c2prompt_jax.engine.rounds import Server
from c2prompt_jax.engine.shelf import Shelf
from c2prompt_jax.engine.simulation import Simulation
from c2prompt_jax.engine.timeline import Timeline
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.messages import progress, say
from c2prompt_jax.scenarios.plan import Plan


def reference_servers(simulation: Simulation) -> list[Server]:
    """A federation for each task. A user's aggregator is tried on the first, since it sees fewer clients there."""
    experiment, backbone = simulation.experiment, simulation.experiment.weights.backbone
    timelines = [_alone(simulation.timeline, task) for task in range(len(simulation.timeline.tasks))]
    servers = [
        replace(
            simulation.server, method=build_method(experiment.settings, alone, backbone.architecture), timeline=alone
        )
        for alone in timelines
    ]
    try:
        servers[0].check_aggregator(backbone, timelines[0].federation(experiment.settings, backbone.architecture))
    except C2PromptError as error:
        raise C2PromptError(f"evaluation.references runs the aggregator on each task alone. {error}") from error
    return servers


def train_references(
    simulation: Simulation, servers: list[Server], checkpoints: Checkpoints | None
) -> dict[str, list[float | None]]:
    """Each task's test accuracy alone, after `one_round` and after `all_rounds`, as many as it had in the run."""
    experiment, data = simulation.experiment, simulation.experiment.data
    settings, architecture = experiment.settings, experiment.weights.backbone.architecture
    plan = _side_by_side(data.plan)
    timeline = Timeline.of(plan, data.catalogue)
    simulation.shelf.clear()
    simulation.evaluator.release()
    same_mesh = replace(settings.runtime, client_shards=simulation.execution.devices.rows)
    execution = choose_execution(experiment.workload(plan), same_mesh)
    shelf = Shelf(simulation.frozen, execution, plan, data.training_images, settings.train)
    federation = timeline.federation(settings, architecture)

    states: list[PyTree] = [server.method.init() for server in servers]
    accuracy: dict[str, Any] = {name: [None] * len(servers) for name in ("one_round", "all_rounds")}
    done = 0
    if checkpoints and (restored := checkpoints.restore(states)):
        done, states, accuracy = restored

    with progress("References", timeline.rounds, done) as report:
        for number in range(done, timeline.rounds):
            members = {
                task: Member(np.array(timeline.tasks[task].clients), partial(server.play, states[task], number))
                for task, server in enumerate(servers)
                if number < server.timeline.rounds
            }
            clients = VmappedClients(shelf, federation, timeline.round(number), Journal(_within(report, number)))
            for task, (state, _) in play_together(members, clients, plan.clients).items():
                states[task] = state
                for name, last_round in ("one_round", 0), ("all_rounds", servers[task].timeline.rounds - 1):
                    if number == last_round:
                        accuracy[name][task] = _accuracy(
                            simulation, servers[task], state, number, data.plan.tasks[task].test
                        )
            if checkpoints:
                checkpoints.save(number + 1, states, accuracy)
            say(f"References: round {number} ({number + 1} of {timeline.rounds})")
    return accuracy


def _within(report: Callable[..., None], number: int) -> Callable[[str, float], None]:
    return lambda purpose, share: report(number + share * (purpose == "training"), f"References: {purpose}")


def _alone(timeline: Timeline, index: int) -> Timeline:
    task = timeline.tasks[index]
    task = replace(
        task, first_phase=0, last_phase=task.last_phase - task.first_phase, clients=list(range(len(task.clients)))
    )
    return replace(timeline, tasks=[task], clients=len(task.clients), phases=task.last_phase + 1)


def _side_by_side(plan: Plan) -> Plan:
    """All tasks start at once, and every holding has a client of its own."""
    train: list[dict[int, np.ndarray]] = [{} for _ in plan.tasks]
    for client, holding in enumerate(plan.holdings):
        train[holding.task][client] = holding.rows
    tasks = tuple(
        replace(task, first_phase=0, last_phase=task.last_phase - task.first_phase, train=held)
        for task, held in zip(plan.tasks, train, strict=True)
    )
    return replace(plan, tasks=tasks, clients=len(plan.holdings), phases=max(task.last_phase for task in tasks) + 1)


def _accuracy(simulation: Simulation, server: Server, state: PyTree, number: int, rows: np.ndarray) -> float | None:
    now = server.timeline.round(number)
    predictor = simulation.execution.devices.put(server.method.predictor(state, now))
    (guesses,) = simulation.evaluator.guess(predictor, server.timeline, now, rows, [0])
    return simulation.evaluator.accuracy(rows, guesses)
