"""Stored runs that are damaged, cut short or someone else's, and settings past any real use."""

import copy
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.store import required_keys
from c2prompt_jax.store.checkpoints import Checkpoints
from c2prompt_jax.store.workdir import Workdir
from c2prompt_jax.study import canvas
from tests.colours import colour_config, colours, scores
from tests.pictures import write_files
from tests.toys import ROOT, assert_identical

CONFIG = colour_config("linear", "overlapping", evaluation__references=True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return c2.run(CONFIG, tmp_path_factory.mktemp("finished"), data=colours())


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished.workdir, tmp_path / "run")


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(ROOT / "tests/samples/workdir-format-2", tmp_path / "sample")


def test_a_colleagues_runtime_is_never_used(sample, tmp_path, monkeypatch):
    manifest = json.loads((sample / "experiment.json").read_text())
    theirs = {"cache_dir": str(tmp_path / "theirs"), "mirror": "http://127.0.0.1:1", "coordinator": "127.0.0.1:1"}
    manifest["config"]["runtime"] |= theirs
    (sample / "experiment.json").write_text(json.dumps(manifest))
    used = []
    monkeypatch.setattr("c2prompt_jax.runner.engine.use_compilation_cache", used.append)
    c2.fork(sample, 1)
    c2.Recording(sample).replay(None, 0)
    assert [getattr(runtime, name) for runtime in used for name in theirs] == [None] * 6
    assert not (tmp_path / "theirs").exists()


def test_a_dataset_name_cannot_bring_code():
    config = colour_config("ncm", data__name="tfds:someone:their_dataset")
    with pytest.raises(c2.C2PromptError, match="must be as in tfds:NAME"):
        c2.run(config)


@pytest.mark.parametrize("lost", ["round-0004/state", "round-0004", ""])
def test_running_again_mends_a_finished_run_and_an_export_waits_for_that(finished, run, tmp_path, lost):
    shutil.rmtree(run / "checkpoints" / lost)
    with pytest.raises(
        c2.C2PromptError, match=r"only after 3 of its 4 rounds.*--unfinished" if lost else "no checkpoint"
    ):
        c2.export(run, tmp_path / "model")
    if lost:
        assert cli.main(["export", str(run), str(tmp_path / "early"), "--unfinished"]) == 0
    without_references = colour_config("linear", "overlapping")
    mended = c2.run(without_references, run, data=colours())
    assert (scores(mended), mended.report["references"]) == (scores(finished), finished.report["references"])
    assert (run / "losses.jsonl").read_bytes() == (finished.workdir / "losses.jsonl").read_bytes()
    images = colours().images[:5]
    assert_identical(
        c2.load(c2.export(run, tmp_path / "model")).logits(images, 0), c2.load(finished.workdir).logits(images, 0)
    )


@pytest.mark.parametrize(
    ("state", "memory", "difference"),
    [
        ({"a": np.zeros((2, 4), np.float32)}, None, r"a was float32\[2, 3\] and is now float32\[2, 4\]"),
        ({"a": np.zeros((2, 3), np.int32)}, None, "is now int32"),
        ({"b": np.zeros((2, 3), np.float32)}, None, "b was absent"),
        ({"a": np.zeros((2, 3), np.float32)}, np.zeros(5, np.float32), "0 was absent"),
    ],
)
def test_a_checkpoint_of_another_shape_is_not_called_damaged(tmp_path, state, memory, difference):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, {"a": np.ones((2, 3), np.float32)}, None)
    with pytest.raises(c2.C2PromptError, match=f"is sound, but does not fit.*{difference}") as caught:
        checkpoints.restore(state, memory)
    assert "elete" not in str(caught.value)


@pytest.mark.parametrize("renames", [0, 1])
def test_a_killed_export_can_be_repeated(run, tmp_path, monkeypatch, renames):
    replace, done = Path.replace, []

    def killed(source, target):
        if len(done) == renames and not (tmp_path / "left").exists():
            shutil.copytree(tmp_path / "model", tmp_path / "left")
        done.append(replace(source, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        c2.export(run, tmp_path / "model")
    assert list((tmp_path / "left").glob(".*.partial"))
    assert sorted(file.name for file in c2.export(run, tmp_path / "left").iterdir()) == [
        "model.json",
        "model.safetensors",
    ]
    for folder in (tmp_path / "left", write_files(tmp_path / "weights", {"model.safetensors": b"Someone's own."})):
        with pytest.raises(c2.C2PromptError, match="already exists"):
            c2.export(run, folder)


@pytest.mark.parametrize("kept", [0, 1, 25, 26, 27, 40])
def test_a_cut_log_goes_on_after_its_last_whole_line(tmp_path, kept):
    folder = Workdir(tmp_path)
    length, file = folder.log_losses([{"round": 0}, {"round": 1}], 0), tmp_path / "losses.jsonl"
    file.write_bytes(file.read_bytes()[:kept])
    assert folder.log_losses([{"round": 2}], length) == file.stat().st_size
    assert [json.loads(line)["round"] for line in file.read_text().splitlines()] == [0, 2][kept < 26 :]


def without_each_key(document, depth=4):
    """Copies that lack one key each. Of a list, the first item stands for all."""
    inner = document[0] if isinstance(document, list) and document else document
    for name in inner if isinstance(inner, dict) and depth else ():
        for damaged in (None, *without_each_key(inner[name], depth - 1)):
            whole = copy.deepcopy(document)
            target = whole[0] if isinstance(whole, list) else whole
            del target[name]
            target.update({} if damaged is None else {name: damaged})
            yield whole


@pytest.mark.parametrize(
    ("file", "required"),
    [
        ("results.json", "RESULTS"),
        ("experiment.json", "MANIFEST"),
        ("export/model.json", "EXPORT"),
        ("cell.json", None),
    ],
)
def test_a_missing_key_is_never_a_raw_error(sample, file, required, monkeypatch, tmp_path):
    monkeypatch.setattr(canvas.Figure, "savefig", lambda figure, path, **options: Path(path).touch())
    stored, outcomes = json.loads((sample / file).read_text()), set()
    if "defaults" in stored:  # A field that is absent takes its default, so only the sections' names are kept.
        stored["defaults"] = {}
    stored["config"] = {
        name: {key: part[key] for key in part if key in ("name", "image_size") or name == "method"}
        if name != "seed"
        else part
        for name, part in stored["config"].items()
    }
    for damaged in without_each_key(stored):
        (sample / file).write_text(json.dumps(damaged))
        try:
            if file in ("results.json", "cell.json"):
                c2.report(sample, output=tmp_path / "report")
            else:
                c2.load((sample / file).parent)
            outcomes.add("opened")
        except c2.C2PromptError:
            outcomes.add("refused")
    assert "opened" in outcomes
    assert required is None or required_keys.first_missing(stored, getattr(required_keys, required)) is None


def test_results_that_lack_a_key_are_written_again(finished, run):
    (run / "results.json").write_text(
        json.dumps({name: each for name, each in finished.report.items() if name != "bytes"})
    )
    assert scores(c2.run(CONFIG, run, data=colours())) == scores(finished)


@pytest.mark.parametrize("shape", [(3, 32, 32), (32, 32, 4), (32, 32, 3), (32, 32, 1)])
def test_one_image_is_never_taken_for_a_batch(finished, shape):
    with pytest.raises(c2.C2PromptError, match=r"\[None\]"):
        c2.load(finished.workdir).logits(np.zeros(shape, np.uint8))


def test_three_grey_images_are_still_three_for_a_model_of_grey_ones(sample):
    with pytest.warns(UserWarning, match="taken as three"):
        assert len(c2.load(sample).logits(np.zeros((3, 28, 28), np.uint8))) == 3


@pytest.mark.parametrize(
    ("config", "fields", "limit"),
    [
        ("quickstart", "scenario.clients=1000000", "10,000"),
        ("quickstart", "scenario.phases=1000000", "1,000"),
        ("quickstart", "scenario.clients=10000 scenario.phases=1000", "200,000"),
        ("quickstart", "scenario.rounds_per_phase=1000000000", "100,000"),
        ("quickstart", "train.epochs=1000000000", "10,000"),
        ("quickstart", "method.lcdc_steps=1000000000", "1,000,000"),
        ("cifar100_fcil", "scenario.clients=1000000", "10,000"),
        ("pacs_small", "scenario.clients=1000000", "10,000"),
    ],
)
def test_sizes_past_the_limits_are_refused_at_once(config, fields, limit, capsys, tmp_path):
    started = time.monotonic()
    assert (
        cli.main([f"--config={config}", f"--workdir={tmp_path}", *(f"--config.{each}" for each in fields.split())]) == 1
    )
    assert limit in capsys.readouterr().err
    assert time.monotonic() - started < 10


@pytest.mark.parametrize(
    ("changes", "doubt"),
    [
        ({"backbone__pixel_mean": (124, 116, 104)}, "Divide them by 255"),
        ({"backbone__pixel_std": (58, 57, 57)}, "Divide them by 255"),
        ({"federation__broken_clients": (0, 1, 2)}, "No client ever delivered"),
        ({"federation__dropout": 0.99999}, "No client ever delivered"),
    ],
)
def test_doubt_is_spoken(changes, doubt, finished):
    assert doubt in " ".join(c2.run(colour_config("linear", **changes), data=colours()).report["notes"])
    assert doubt not in " ".join(finished.report["notes"])
