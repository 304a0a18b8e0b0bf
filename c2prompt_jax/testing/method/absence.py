"""Checks that a client without images, or one that drops out of a round, has no say in the result."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.federation.server import Outcome, Server
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.methods import Round
from c2prompt_jax.methods.requests import Backend, Map, Minimise, Reply, Request, Sum
from c2prompt_jax.scenarios.plan import Plan
from c2prompt_jax.testing.method.findings import advising, first_difference, first_inequality, located
from c2prompt_jax.testing.method.predictions import outputs
from c2prompt_jax.testing.method.toy_run import ToyRun, copy_of, engine_for, new_server, play, watched
from c2prompt_jax.testing.method.watching import WatchedMethod


def check_empty_client(run: ToyRun) -> None:
    experiment = run.engine.experiment
    plan = _with_newcomer(experiment.data.plan)
    engine = engine_for(replace(experiment, data=replace(experiment.data, plan=plan)))
    with advising("This run has clients without images in some phases. Their task_ids and holding_ids are -1."):
        server, state = new_server(engine)
        server = watched(server, state)
        state = play(engine, server, state)
        found = outputs(engine, server.method.predictor(state.method, engine.timeline.round(0)), 0)
        while state.rounds_done < engine.rounds:
            state = play(engine, server, state)
    # Only after one round, since control variates are rightly averaged over all clients, and act from the next.
    if title := first_difference(found, outputs(run.engine, run.predictors[0], 0)):
        raise C2PromptError(
            f"One more client, which has no images, changes the {title} after the first round. In "
            f"{located(run.method.commit)} or wherever clients are averaged, weigh them by uploads.images or "
            "uploads.active, and do not divide by their number."
        )


def check_dropout(run: ToyRun) -> None:
    if not run.method.trains:  # A run refuses federation.dropout for it.
        return
    engine = run.engine
    for number in range(engine.rounds_per_phase):
        now = engine.timeline.round(number)
        first_client = np.arange(len(now.active)) == now.active.argmax()
        with advising(f"Client {now.active.argmax()} dropped out of round {number}."):
            state, outcome = _play_without(run, number, first_client, WatchedMethod)
            garbled, _ = _play_without(run, number, first_client, _GarblingLostAnswers)
        if path := first_inequality({"state": garbled.method}, {"state": state.method}):
            raise C2PromptError(
                f"The answer of a client that dropped out reaches {path}. In {located(run.method.train)}, use only "
                "the rows that clients.answered marks, or leave the averaging to commit."
            )
        with advising(f"Every client dropped out of round {number}."):
            idle, _ = _play_without(run, number, now.active, WatchedMethod)
        of_others, of_none, of_all = (
            outputs(engine, run.method.predictor(each.method, now), number)
            for each in (state, idle, run.states[number + 1])
        )
        others_learned = outcome.result and first_difference(outcome.result.prompts, outcome.result.previous)
        if others_learned and first_inequality(of_all, of_none) and not first_inequality(of_others, of_none):
            raise C2PromptError(
                f"When client {now.active.argmax()} drops out, the work of the others is lost too. In "
                f"{located(run.method.commit)}, take no client's row by its position: an inactive one keeps its "
                "previous values. Weigh the rows by uploads.images, as methods.store_shared does."
            )


def _with_newcomer(plan: Plan) -> Plan:
    """One more client, which is empty in the first phase. It then takes over from another, which is left empty."""
    last, tasks = plan.tasks[-1], plan.tasks
    if last.first_phase and not last.spans:
        train = dict(last.train)
        train[plan.clients] = train.pop(min(train))
        tasks = (*tasks[:-1], replace(last, train=train))
    return replace(plan, tasks=tasks, clients=plan.clients + 1)


def _play_without(
    run: ToyRun, number: int, dropped: np.ndarray, watcher: type[WatchedMethod]
) -> tuple[RunState, Outcome]:
    server, first = run.engine.server, run.states[0]
    method: Any = watcher(run.method, first.method)
    dropping = _ServerWithDropouts(method, server.timeline, server.chosen_rule, server.participation, dropped)
    return dropping.play(copy_of(run.states[number]), run.engine.backend(Journal()), Journal())


@dataclass(frozen=True)
class _ServerWithDropouts(Server):
    """Loses the answers of chosen clients, where `federation.dropout` would draw them."""

    dropped: Any = None  # [K]

    def _train(self, state: PyTree, now: Round, delivering: np.ndarray, *others: Any, **options: Any) -> Any:
        state, uploads, left_out = super()._train(state, now, delivering & ~self.dropped, *others, **options)
        return state, uploads, left_out | self.dropped


class _GarblingLostAnswers(WatchedMethod):
    """A simulated reply has the rows of clients that did not answer. This changes them, to see if they are read."""

    def ask(self, backend: Backend, request: Request, hook: Any) -> Reply:
        reply = super().ask(backend, request, hook)
        if not (lost := request.who & ~reply.answered).any():
            return reply

        def garble(leaf: Any) -> np.ndarray:
            rows = np.array(leaf)
            if rows.dtype != bool:
                rows[lost] = 2 * rows[lost] + 1
            return rows

        if isinstance(request, Minimise):
            return reply._replace(values=request.map_client_rows(partial(jax.tree.map, garble), reply.values))
        return reply._replace(values=jax.tree.map(garble, reply.values)) if isinstance(request, Sum | Map) else reply
