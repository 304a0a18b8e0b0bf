"""A method's run on the toy, kept round by round for the checks to repeat parts of it."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.vmap.mesh import Devices
from c2prompt_jax.federation.server import Server
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.methods import Method, Predictor
from c2prompt_jax.methods.requests import Backend, Minimise, OverImages
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import Experiment
from c2prompt_jax.store.checkpoints import Checkpoints
from c2prompt_jax.testing.method import shapes
from c2prompt_jax.testing.method.watching import WatchedMethod


class Asked(NamedTuple):
    request: OverImages | Minimise  # With its markers.
    hook: Any  # The method's function that made it.
    round: int  # That was being played. The request of an `end_phase` has the number of the one before.


def checking_device() -> jax.Device:
    """The CPU if JAX may use it, since an accelerator rounds products and adds in no fixed order."""
    with suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return jax.local_devices()[0]


def engine_for(experiment: Experiment) -> Engine:
    engine = Engine(experiment)
    # With room for every image, the tables have one shape in all scenarios, which can then share compiled steps.
    capacity = max(engine.execution.capacity, len(experiment.data.catalogue.labels))
    engine.execution = replace(engine.execution, devices=Devices.of([checking_device()]), capacity=capacity)
    return engine


def new_server(engine: Engine) -> tuple[Server, RunState]:
    """A server with a new instance of the method, and its first state, as in a process that has just started."""
    method = engine.mode.build_method(engine.timeline)
    server = replace(engine.server, method=method)
    shapes.check_first_state(method.init(), method.init)
    return server, server.init()


def watched(server: Server, first: RunState) -> Server:
    watcher: Any = WatchedMethod(server.method, copy_of(first).method)
    return replace(server, method=watcher)


def play(engine: Engine, server: Server, state: RunState, backend: Backend | None = None) -> RunState:
    """One round. It works on a copy, since a method may change its state in place."""
    journal = Journal()
    return server.play(copy_of(state), backend or engine.backend(journal), journal)[0]


def copy_of(state: RunState) -> RunState:
    copied: RunState = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, state)
    return copied


class ToyRun:
    """Plays every round with one instance of the method, and checks the shapes of all that it gives.

    Attributes:
        states: Before the first round, and after each as a checkpoint gave it back.
        predictors: The server's after each round.
        asked: Every request that read images.
        changed_attributes: Those of the method that the rounds changed.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.engine = engine_for(experiment)
        server, first = new_server(self.engine)
        self.method: Method = server.method
        self.states, self.predictors, self.asked = [first], list[Predictor](), list[Asked]()
        watcher: Any = WatchedMethod(self.method, copy_of(first).method, traces_requests=True)
        server, attributes = replace(server, method=watcher), _attributes(self.method)
        for number in range(self.engine.rounds):
            state = _saved_and_restored(play(self.engine, server, self.states[-1]), first)
            self.states.append(state)
            self.predictors.append(self.method.predictor(copy_of(state).method, self.engine.timeline.round(number)))
            self.asked += [Asked(request, hook, number) for request, hook in watcher.requests]
            watcher.requests.clear()
        self.changed_attributes = sorted(name for name, _ in _attributes(self.method).items() - attributes.items())


def _attributes(method: Method) -> dict[str, str]:
    return {name: repr(value) for name, value in vars(method).items()}


def _saved_and_restored(state: RunState, first: RunState) -> RunState:
    with tempfile.TemporaryDirectory(prefix="c2prompt-check-") as folder:
        checkpoints = Checkpoints(Path(folder))
        checkpoints.save(state.rounds_done, state.method, None, state.rule, state.clients)
        saved = checkpoints.read(state.rounds_done, first.method, first.rule, first.clients)
    return RunState(saved.rounds_done, saved.state, saved.memory, saved.clients)
