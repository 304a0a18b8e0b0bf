"""The two runs that a federation is measured between: every client alone, and all images at one client."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from c2prompt_jax.federation import lockstep
from c2prompt_jax.federation.server import ClientsIn, Outcome, RunState, Server
from c2prompt_jax.scenarios.plan import Plan, Task, join, no_rows
from c2prompt_jax.scenarios.timeline import Timeline


@dataclass(frozen=True)
class IsolatedClients:
    """A server for each client, played together. The states are lists of theirs."""

    servers: dict[int, Server]
    timeline: Timeline

    def init(self) -> RunState:
        return _stacked([server.init() for server in self.servers.values()])

    def play(self, state: RunState, clients_in: ClientsIn) -> tuple[RunState, Outcome]:
        players = {
            client: lockstep.Player(np.array([client]), partial(server.play, RunState(state.rounds_done, *own)))
            for (client, server), *own in zip(self.servers.items(), state.method, state.rule, strict=True)
        }
        played = lockstep.play_together(players, clients_in, self.timeline)
        return _stacked([played[client][0] for client in self.servers]), Outcome()


def _stacked(states: list[RunState]) -> RunState:
    return RunState(states[0].rounds_done, [state.method for state in states], [state.rule for state in states])


def pooled_plan(plan: Plan, pooled: Timeline) -> Plan:
    """The images of `Timeline.pooled`, with those that the client already had at the end."""
    tasks = []
    for outline in pooled.tasks:
        phase = outline.first_phase
        running = [plan.holdings[index] for index in plan.holdings_in(phase).values()]
        arriving = join([holding.rows for holding in running if holding.first_phase == phase])
        carried = join([holding.rows for holding in running if holding.first_phase < phase])
        rows = join([arriving, carried])
        tasks.append(Task(tuple(outline.classes), phase, phase, {0: rows}, no_rows(), carried=len(carried)))
    return replace(plan, tasks=tuple(tasks), clients=1)
