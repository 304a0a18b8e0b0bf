import json
import struct
import time
from unittest.mock import Mock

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


def test_curves_and_the_callback_follow_a_run_through_an_interruption(tmp_path, monkeypatch):
    pytest.importorskip("tensorboardX")
    # The run resumes within the second in which it began.
    monkeypatch.setattr("tensorboardX.event_file_writer.time", Mock(wraps=time, time=lambda: 1.8e9))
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


def offline_records(workdir):
    """What would be uploaded, in LevelDB's log format: a header, then a checksum, length and kind each."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = workdir.glob("wandb/offline-run-*/*.wandb")
    content = file.read_bytes()[7:]
    while content:
        _, size, kind = struct.unpack_from("<IHB", content)
        assert kind == 1  # A whole record, since the file is shorter than a block.
        yield Record.FromString(content[7 : 7 + size])
        content = content[7 + size :]


def test_a_sweep_reports_to_weights_and_biases_offline(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": tmp_path,
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    options = {"seeds": [0, 1], "fields": {"runtime.wandb": "colours"}, "data": colours()}
    cells = c2.sweep(colour_config("linear"), tmp_path / "rates", **options)
    wandb.teardown()
    for cell in cells:
        records = list(offline_records(cell.workdir))
        run = next(record.run for record in records if record.HasField("run"))
        assert (run.project, run.run_group, run.display_name) == ("colours", "rates", cell.workdir.name)
        assert run.run_id == (cell.workdir / "wandb/run-id").read_text()
        assert {item.key: item.value_json for item in run.config.update}["seed"] == str(cell.config.seed)
        logged = [
            {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        assert [(each["round"], each["loss"]) for each in logged] == [
            (entry["round"], entry["loss"]) for entry in cell.result.report["rounds"]
        ]


@pytest.mark.parametrize(
    ("field", "package"), [({"runtime__tensorboard": True}, "tensorboardX"), ({"runtime__wandb": "x"}, "wandb")]
)
def test_a_missing_extra_is_named(field, package, tmp_path, monkeypatch):
    monkeypatch.setattr("c2prompt_jax.runner.tracking.find_spec", lambda name: None)
    with pytest.raises(c2.C2PromptError, match=f"pip install {package}"):
        c2.run(colour_config("linear", **field), tmp_path, data=colours())
