"""Ctrl-C while Orbax is at work."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orbax.checkpoint as ocp
import pytest

from c2prompt_jax.store.checkpoints import Checkpoints

STATE = {"values": np.arange(6, dtype=np.float32)}


@pytest.fixture
def checkpoints(tmp_path):
    saved = Checkpoints(tmp_path, keep=1)
    saved.save(1, STATE, None)
    return saved


def press_ctrl_c_in(monkeypatch, step, times=1):
    """Interrupts the first call of Orbax's `step`. Returns a list that gains an entry for each call that finishes."""
    original, presses, finished = getattr(ocp.Checkpointer, step), iter(range(times)), []

    def interrupted(*args, **kwargs):
        for _ in presses:
            signal.raise_signal(signal.SIGINT)
        finished.append(original(*args, **kwargs))
        return finished[-1]

    monkeypatch.setattr(ocp.Checkpointer, step, interrupted)
    return finished


def test_a_save_finishes_first(checkpoints, tmp_path, monkeypatch):
    press_ctrl_c_in(monkeypatch, "save")
    with pytest.raises(KeyboardInterrupt):
        checkpoints.save(2, STATE, "second")
    assert [entry.name for entry in tmp_path.iterdir()] == ["round-0002"]
    assert checkpoints.restore(STATE).record == "second"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_read_finishes_first(checkpoints, monkeypatch):
    finished = press_ctrl_c_in(monkeypatch, "restore")
    with pytest.raises(KeyboardInterrupt):
        checkpoints.restore(STATE)
    assert list(finished[-1]["state"]) == ["values"]


def test_a_second_press_does_not_wait(checkpoints, monkeypatch):
    press_ctrl_c_in(monkeypatch, "save", times=2)
    with pytest.raises(KeyboardInterrupt):
        checkpoints.save(2, STATE, None)
    assert checkpoints.rounds() == [1]


def test_another_thread_can_save(checkpoints):
    with ThreadPoolExecutor() as pool:
        pool.submit(checkpoints.save, 2, STATE, None).result()
    assert checkpoints.rounds() == [2]
