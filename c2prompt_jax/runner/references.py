"""Trains every task alone with the run's own method, for forward and combined transfer."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.vmap.backend import VmapBackend
from c2prompt_jax.backends.vmap.device_cache import DeviceCache
from c2prompt_jax.backends.vmap.planner import choose_execution
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import progress, say
from c2prompt_jax.base.settings import FederationSettings
from c2prompt_jax.federation.lockstep import FederationRound, play_together
from c2prompt_jax.federation.server import Server
from c2prompt_jax.federation.state import RunState, joined, separated
from c2prompt_jax.inference.trained import TrainedModel
from c2prompt_jax.methods import Federation
from c2prompt_jax.runner.display import within_round
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.scenarios.plan import Plan
from c2prompt_jax.scenarios.timeline import Timeline
from c2prompt_jax.store.checkpoints import Checkpoints


def reference_servers(engine: Engine) -> list[Server]:
    """A healthy federation for each task. The rule is tried on the first, since it sees fewer clients there."""
    timeline = Timeline.of(_side_by_side(engine.experiment.data.plan), engine.experiment.data.catalogue)
    timelines = [
        replace(
            timeline,
            tasks=[replace(task, clients=list(range(len(task.clients))))],
            clients=len(task.clients),
            phases=task.last_phase + 1,
        )
        for task in timeline.tasks
    ]
    healthy = replace(engine.server, participation=FederationSettings())
    servers = [replace(healthy, method=engine.mode.build_method(alone), timeline=alone) for alone in timelines]
    try:
        servers[0].init()
    except C2PromptError as error:
        raise C2PromptError(f"evaluation.references runs the aggregator on each task alone. {error}") from error
    return servers


def train_references(
    engine: Engine, servers: list[Server], checkpoints: Checkpoints | None
) -> dict[str, list[float | None]]:
    """Each task's test accuracy alone, after `one_round` and after `all_rounds`, as many as it had in the run."""
    experiment, data = engine.experiment, engine.experiment.data
    settings = experiment.settings
    plan = _side_by_side(data.plan)
    timeline = Timeline.of(plan, data.catalogue)
    engine.device_cache.clear()
    engine.evaluator.release()
    same_mesh = replace(settings.runtime, client_shards=engine.execution.devices.rows)
    execution = choose_execution(experiment.workload(plan), same_mesh)
    cache = DeviceCache(engine.frozen, execution, plan, data, settings, engine.features)
    federation = Federation.of(timeline, settings, experiment.weights.backbone)

    blank = joined([server.init() for server in servers])
    accuracy: dict[str, Any] = {name: [None] * len(servers) for name in ("one_round", "all_rounds")}
    done, states = 0, separated(blank)
    if checkpoints and (restored := checkpoints.restore(blank.method, blank.rule, blank.clients)):
        done, accuracy = restored.rounds_done, restored.record
        states = separated(RunState(done, restored.state, restored.memory, restored.clients))

    with progress("References", timeline.rounds, done) as report:
        for number in range(done, timeline.rounds):
            running = [task for task, server in enumerate(servers) if number < server.timeline.rounds]
            players = [
                FederationRound(
                    np.array(timeline.tasks[task].clients), partial(servers[task].play, states[task], journal=Journal())
                )
                for task in running
            ]
            backend = VmapBackend(
                cache, engine.evaluator, federation, Journal(within_round(report, number, "References", 1.0))
            )
            for task, (state, _) in zip(running, play_together(players, backend, timeline), strict=True):
                states[task] = state
                for name, last_round in ("one_round", 0), ("all_rounds", servers[task].timeline.rounds - 1):
                    if number == last_round:
                        accuracy[name][task] = _accuracy(engine, servers[task], state.method, number, task)
            if checkpoints:
                whole = joined(states)
                checkpoints.save(number + 1, whole.method, accuracy, whole.rule, whole.clients)
            say(f"References: round {number} ({number + 1} of {timeline.rounds})")
    return accuracy


def _side_by_side(plan: Plan) -> Plan:
    """All tasks start at once, and every holding has a client of its own."""
    train: list[dict[int, np.ndarray]] = [{} for _ in plan.tasks]
    for client, holding in enumerate(plan.holdings):
        train[holding.task][client] = holding.rows
    tasks = tuple(
        replace(
            task,
            first_phase=0,
            last_phase=task.last_phase - task.first_phase,
            train=held,
            spans=None,
            flipped=frozenset(),
        )
        for task, held in zip(plan.tasks, train, strict=True)
    )
    return replace(plan, tasks=tasks, clients=len(plan.holdings), phases=max(task.last_phase for task in tasks) + 1)


def _accuracy(engine: Engine, server: Server, state: PyTree, number: int, task: int) -> float | None:
    now, plan = server.timeline.round(number), engine.experiment.data.plan
    predictor = engine.execution.devices.put(server.method.predictor(state, now))
    model = TrainedModel(predictor, server.timeline, number, np.zeros(len(plan.tasks), int))
    (guesses,) = engine.evaluator.guess([(model, task if plan.task_known else None)], plan.tasks[task].test)
    return engine.evaluator.accuracy(plan.tasks[task].test, guesses)
