import struct

import numpy as np
import pytest

import c2prompt_jax as c2
from tests.colours import colour_config, colours


def curves(folder):
    """Reads TensorBoard's records: a length, its checksum, an event, its checksum. A restart drops later steps."""
    events, points = pytest.importorskip("tensorboardX.proto.event_pb2"), {}
    for file in sorted(folder.iterdir()):
        content = file.read_bytes()
        while content:
            (size,) = struct.unpack_from("<Q", content)
            event, content = events.Event.FromString(content[12 : 12 + size]), content[16 + size :]
            points |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    return points


def test_curves_and_the_callback_follow_a_run_through_an_interruption(tmp_path):
    pytest.importorskip("tensorboardX")
    config, seen = colour_config("linear", "domains", runtime__tensorboard=True), {}

    def callback(number, figures):
        seen[number] = figures
        if number == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        c2.run(config, tmp_path, c2.aggregation.fedavgm(), data=colours(), callback=callback)
    report = c2.run(config, tmp_path, c2.aggregation.fedavgm(), data=colours(), callback=callback).report
    assert [seen[number]["loss"] for number in range(4)] == [entry["loss"] for entry in report["rounds"]]
    assert ("test/accuracy" in seen[2], seen[3]["test/accuracy"]) == (False, np.mean(report["accuracy"][-1]))
    assert {"rule/step_length", "held_out/accuracy", "test/task_2"} <= seen[3].keys()
    expected = {(name, number): value for number, figures in seen.items() for name, value in figures.items()}
    assert curves(tmp_path / "tensorboard") == pytest.approx(expected)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("c2prompt_jax.runner.tracking.find_spec", lambda name: None)
    with pytest.raises(c2.C2PromptError, match="pip install tensorboardX"):
        c2.run(colour_config("linear", runtime__tensorboard=True), tmp_path, data=colours())
