"""Several devices and hosts compute what one device does."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import jax
import pytest

import c2prompt_jax as c2
from c2prompt_jax.store.checkpoints import Checkpoints
from tests.toys import (
    ROOT,
    assert_agree,
    assert_updates_agree,
    difference,
    launch,
    play_for_updates,
    simulate,
    toy_config,
    toy_flags,
)

pytestmark = pytest.mark.slow

# Under SGD and without compensation, since Adam amplifies the rounding by which layouts differ.
SETTINGS = {
    "scenario.clients": 5,
    "scenario.phases": 2,
    "train.optimizer": "sgd",
    "train.learning_rate": 0.01,
    "train.augment": "flip",
    "train.epochs": 3,
    "method.lcdc": False,
    "method.blocks": 7,
    "evaluation.task_free": False,
    "runtime.record_uploads": True,
}


def start(workdir, devices, *flags):
    settings = [f"--config.{field}={value}" for field, value in SETTINGS.items()]
    environment = {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={devices}",
    }
    return launch(*toy_flags(), *settings, f"--workdir={workdir}", *flags, env=environment)


def start_hosts(workdir, client_shards):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = f"--config.runtime.coordinator=127.0.0.1:{probe.getsockname()[1]}", "--config.runtime.processes=2"
    shared += (f"--config.runtime.client_shards={client_shards}",)
    return [
        start(workdir, 1, *shared, "--config.runtime.host_timeout=10", f"--config.runtime.process_id={index}")
        for index in (0, 1)
    ]


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


@pytest.fixture(scope="module")
def on_one_device():
    simulation = simulate(toy_config(**SETTINGS))
    state, updates = play_for_updates(simulation, 4)
    return state.method, updates, simulation.evaluate(state)["test"]["accuracy"]


def updates_in(uploads):
    return {"prompts": uploads.updates, "head": difference(uploads.heads, uploads.previous_heads)}


def assert_ends_alike(workdir, on_one_device):
    state, updates, accuracy = on_one_device
    recording = c2.Recording(workdir)
    assert_updates_agree([updates_in(recording.uploads(number)) for number in recording.rounds], updates)
    stored = Checkpoints(workdir / "checkpoints").restore(state).state
    assert_agree((stored.pool, stored.heads), (state.pool, state.heads), 1e-3)  # Four rounds compound the rounding.
    assert json.loads((workdir / "results.json").read_text())["accuracy"][-1] == accuracy


def test_a_checkpoint_from_four_devices_resumes_on_eight(on_one_device, tmp_path):
    assert "4 x cpu" in finish(start(tmp_path, 4, "--config.runtime.client_shards=4"))
    assert_ends_alike(tmp_path, on_one_device)
    (tmp_path / "results.json").unlink()
    shutil.rmtree(tmp_path / "checkpoints/round-0004")
    shutil.rmtree(tmp_path / "records/round-0003")
    output = finish(start(tmp_path, 8, "--config.runtime.client_shards=2"))
    assert "8 x cpu" in output
    assert "Resuming after 3" in output
    assert_ends_alike(tmp_path, on_one_device)


def test_two_hosts_agree_and_survive_losing_one(on_one_device, tmp_path):
    """First each host has clients of its own, and then they share every batch."""
    lead, other = start_hosts(tmp_path, client_shards=2)
    try:
        while not (tmp_path / "checkpoints/round-0002").exists():
            assert lead.poll() is None, lead.stdout.read()
            time.sleep(0.005)
        other.kill()
        lead.communicate(timeout=120)
        assert lead.returncode != 0
        lead, other = start_hosts(tmp_path, client_shards=1)
        assert re.search("Resuming after [12] ", finish(lead))  # The loss may have come before that save was agreed.
        assert "Round" not in finish(other)
    finally:
        lead.kill()
        other.kill()
    assert_ends_alike(tmp_path, jax.device_get(on_one_device))


@pytest.mark.parametrize(
    "cases",
    [
        ["ridge:class_incremental:federated", "fed_l2p:domains:federated", "linear:overlapping:alone"],
        ["c2prompt:overlapping:federated"],
        ["regmean:class_incremental:federated", "glfc:overlapping:federated", "fed_mos:class_incremental:federated"],
    ],
    ids=["baselines and bounds", "slots drawn after class-aware aggregation", "merges, exemplars and summaries"],
)
def test_a_mesh_trains_as_one_device_does(cases):
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=4"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
    done = subprocess.run(
        [sys.executable, "-m", "tests.sharded", *cases], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.stdout.count("{'clients': 2, 'batch': 2}") == len(cases), done.stderr
