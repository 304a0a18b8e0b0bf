"""A small experiment that most tests share, so that its programs compile once, and helpers to compare results."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import c2prompt_jax as c2
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import WithMemory
from c2prompt_jax.backends.vmap.backend import VmapBackend
from c2prompt_jax.config import set_field
from c2prompt_jax.methods import Clients
from c2prompt_jax.methods.requests import is_training
from c2prompt_jax.runner.engine import Engine

ROOT = Path(__file__).parent.parent

_SMALLEST_UPDATE = 1e-4  # A thousand times the rounding of a float32 parameter near 1.

TOY = {
    "backbone.name": "random:tiny",
    "backbone.image_size": 12,
    "scenario.phases": 3,
    "scenario.rounds_per_phase": 2,
    "scenario.classes_per_task": 4,
    "scenario.share": 0.125,
    "scenario.max_test_per_class": 9,
    "train.epochs": 2,
    "train.batch_size": 11,
    "train.learning_rate": 0.005,
    "method.blocks": (5, 6),
    "method.prompt_length": 8,
    "runtime.precision": "float32",  # An accelerator would take bfloat16, which is too coarse for the comparisons.
    "runtime.attention": "plain",
}


def toy_config(method="c2prompt", **changes):
    """Name a field as `train__epochs`."""
    config = c2.get_config("quickstart", method)
    for field, value in (
        TOY | {"runtime.quiet": True} | {name.replace("__", "."): v for name, v in changes.items()}
    ).items():
        set_field(config, field, value)
    return config


def toy_flags(method="c2prompt"):
    return [f"--config=quickstart:{method}", *(f"--config.{field}={value}" for field, value in TOY.items())]


def simulate(config, aggregator=None, data=None):
    return Engine.of(config, aggregator, data)


def play(simulation, rounds):
    state = simulation.init()
    for _ in range(rounds):
        state, _ = simulation.round(state)
    return state


def clients_of(simulation, state, journal=None):
    """The clients of the round that follows `state`, with their memory. No rule, fault or count of traffic applies."""
    backend = WithMemory(simulation.backend(journal or Journal()), state.clients)
    return Clients(backend, simulation.federation, simulation.timeline.round(state.rounds_done))


@contextmanager
def watching_updates():
    """Gives a list that gains the clients' updates, [K, ...], at each local training.

    They are measured from what a client was sent, so neither a newly drawn slot nor a rule's mixing is among them.
    """
    updates, answer = [], VmapBackend.answer

    def watched(backend, request):
        reply = answer(backend, request)
        if is_training(request):
            updates.append(difference(reply.values.params, request.params))
        return reply

    with mock.patch.object(VmapBackend, "answer", watched):
        yield updates


def play_for_updates(simulation, rounds):
    """The last state, and the clients' updates in each round."""
    with watching_updates() as updates:
        return play(simulation, rounds), updates


def difference(after, before):
    return jax.tree.map(lambda new, old: np.asarray(new, float) - np.asarray(old, float), after, before)


def launch(*flags, **options):
    """Starts `launch.py` as a user would."""
    options["env"] = os.environ | {"PYTHONUNBUFFERED": "1"} | options.get("env", {})
    command = [sys.executable, str(ROOT / "launch.py"), *map(str, flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def assert_agree(found, expected, tolerance=1e-4):
    """Each leaf within `tolerance` of its largest magnitude."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, mine), theirs in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        mine, theirs = np.asarray(mine, float), np.asarray(theirs, float)
        assert mine.shape == theirs.shape, path
        assert np.abs(mine - theirs).max() <= tolerance * np.abs(theirs).max(), (path, np.abs(mine - theirs).max())


def assert_updates_agree(found, expected, tolerance=1e-3):
    """Also that every leaf moved, since parameters that stay where they were agree whatever the code does."""
    assert jax.tree.leaves(expected), "Nothing was trained."
    for path, update in jax.tree.leaves_with_path(expected):
        assert np.abs(update).max() > _SMALLEST_UPDATE, (path, np.abs(update).max())
    assert_agree(found, expected, tolerance)


def assert_identical(found, expected):
    assert_agree(found, expected, tolerance=0)
