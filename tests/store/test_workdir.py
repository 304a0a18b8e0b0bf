"""Results, resuming, and the ways in which a run is interrupted."""

import json
import resource
import shutil
import signal
import time
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.store.checkpoints import Checkpoints
from tests.toys import ROOT, launch, simulate, toy_config, toy_flags


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return c2.run(toy_config(), tmp_path_factory.mktemp("finished"))


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.workdir, tmp_path / "copy")


def assert_same_run(workdir, finished):
    assert json.loads((workdir / "results.json").read_text())["accuracy"] == finished.report["accuracy"]
    assert (workdir / "losses.jsonl").read_text() == (finished.workdir / "losses.jsonl").read_text()
    assert sorted(entry.name for entry in (workdir / "checkpoints").iterdir()) == ["round-0005", "round-0006"]


def wait_for(folder, pattern, process):
    while not any(folder.glob(pattern)):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.001)


def test_results(finished):
    report = json.loads((finished.workdir / "results.json").read_text())
    assert report == finished.report
    assert report["format"] == 1
    assert (
        np.isnan(finished.accuracy) == (np.arange(3)[:, None] < [task["first_phase"] for task in report["tasks"]])
    ).all()
    assert finished.metrics["defined"]["avg"] == pytest.approx(finished.accuracy[-1].mean())
    assert finished.metrics["defined"]["avg"] > 40
    assert finished.metrics["published"]["ft"] is None
    assert 0 < report["bytes"]["up"] < report["bytes"]["down"]
    assert (
        0
        < report["rounds"][0]["diagnostics"]["self_weight"]
        <= report["rounds"][0]["diagnostics"]["within_client_weight"]
        <= 1
    )


def test_a_loaded_model_gives_the_runs_accuracy(finished):
    model, data = c2.load(finished.workdir), simulate(toy_config()).experiment.data
    with np.load(ROOT / "c2prompt_jax/data/fashion_mnist/subset.npz") as subset:
        images, labels = np.repeat(subset["images"][..., None], 3, axis=-1), subset["labels"]
    for index, task in enumerate(data.plan.tasks):
        known = np.array(model.task_classes[index])[model.predict(images[task.test], index)]
        assert 100 * np.mean(known == labels[task.test]) == pytest.approx(finished.accuracy[-1, index])
        free = 100 * np.mean(model.predict(images[task.test]) == labels[task.test])
        assert free == pytest.approx(finished.report["task_free"]["accuracy"][-1][index])
    seen = {label for task in data.plan.tasks for label in task.classes}
    assert np.isfinite(model.logits(np.zeros((1, 40, 17, 3), np.uint8))[0]).tolist() == [
        label in seen for label in range(10)
    ]
    assert model.logits(images[:0], 0).shape == (0, 4)
    for wrong in (
        {"images": images[:2] / 255},
        {"images": images[0]},
        {"images": None},
        {"images": "a.jpg"},
        {"images": images[:2], "task": 9},
    ):
        with pytest.raises(c2.C2PromptError):
            model.logits(**wrong)


@pytest.mark.slow
def test_killed_runs_end_like_an_unbroken_one(finished, tmp_path):
    start = partial(launch, *toy_flags(), "--workdir=relative", cwd=tmp_path)
    workdir = tmp_path / "relative"

    in_a_save = start()
    wait_for(workdir / "checkpoints", "round-0002*", in_a_save)
    in_a_save.send_signal(signal.SIGSTOP)
    with pytest.raises(c2.C2PromptError, match="Another process"):
        c2.run(toy_config(), workdir)
    in_a_save.kill()
    in_a_save.communicate()

    interrupted = start()
    wait_for(workdir / "checkpoints", "round-0003*", interrupted)
    interrupted.send_signal(signal.SIGINT)
    output = interrupted.communicate(timeout=120)[0]
    assert interrupted.returncode == 130
    assert "Resuming after" in output
    assert "Traceback" not in output

    c2.run(toy_config(), workdir)
    assert_same_run(workdir, finished)


def test_a_finished_run_only_prints(finished, copy, monkeypatch, capsys):
    monkeypatch.delattr(Engine, "round")
    assert c2.run(toy_config(runtime__quiet=False, runtime__client_chunk=1), copy).report == finished.report
    assert "published" in capsys.readouterr().out


@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_a_damaged_checkpoint_falls_back(finished, copy, damage):
    (copy / "results.json").unlink()
    largest = max(
        (file for file in (copy / "checkpoints/round-0006").rglob("*") if file.is_file()),
        key=lambda file: file.stat().st_size,
    )
    content = largest.read_bytes()
    middle = len(content) // 2
    largest.write_bytes(
        content[:middle] if damage == "cut" else content[:middle] + bytes(900) + content[middle + 900 :]
    )
    if damage == "remove":
        shutil.rmtree(copy / "checkpoints/round-0006/notes")
    assert "round-0006 is damaged" in c2.run(toy_config(), copy).report["notes"][0]
    assert_same_run(copy, finished)


def test_a_failed_save_leaves_a_usable_checkpoint(finished, copy):
    (copy / "results.json").unlink()
    shutil.rmtree(copy / "checkpoints/round-0006")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    config = toy_config()
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(c2.C2PromptError, match="Could not save a checkpoint"):
            c2.run(config, copy)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry.name for entry in (copy / "checkpoints").iterdir()] == ["round-0005"]
    c2.run(config, copy)
    assert_same_run(copy, finished)


@pytest.mark.parametrize(
    ("config", "rule", "message"),
    [
        (toy_config(train__epochs=3, seed=1), None, r"seed is 1, but was 0\s+train.epochs is 3, but was 2"),
        (toy_config("powder"), None, "method.name is 'powder', but was 'c2prompt'"),
        (toy_config(), lambda uploads: uploads.prompts, "the aggregator is '<lambda>', but was the method's own"),
    ],
)
def test_another_experiment_is_refused(copy, config, rule, message):
    before = {file: file.read_bytes() for file in copy.glob("*.json*")}
    with pytest.raises(c2.C2PromptError, match=message):
        c2.run(config, copy, rule)
    assert {file: file.read_bytes() for file in copy.glob("*.json*")} == before


@pytest.mark.parametrize("what", ["data", "weights"])
def test_other_data_or_weights_are_refused(copy, what):
    manifest = json.loads((copy / "experiment.json").read_text())
    manifest[what]["fingerprint"] = "another"
    (copy / "experiment.json").write_text(json.dumps(manifest))
    with pytest.raises(c2.C2PromptError, match=f"the {what} differ"):
        c2.run(toy_config(), copy)


def test_stored_values_win_over_changed_defaults(copy):
    manifest = json.loads((copy / "experiment.json").read_text())
    manifest["config"]["method"]["tau"] = manifest["defaults"]["method.tau"] = 0.3
    del manifest["config"]["train"]["optimizer"]
    (copy / "experiment.json").write_text(json.dumps(manifest))
    (copy / "results.json").unlink()
    assert c2.run(toy_config(), copy).report["config"]["method"]["tau"] == 0.3
    with pytest.raises(c2.C2PromptError, match=r"method.tau is 0.2, but was 0.3"):
        c2.run(toy_config(method__tau=0.2), copy)


def test_a_non_finite_state_leaves_the_last_finite_checkpoint(tmp_path):
    def fails_later(uploads):
        return jax.tree.map(lambda leaf: leaf / (uploads.round < 2), uploads.prompts)

    with pytest.raises(c2.C2PromptError, match=r"aggregator is not finite \(A\) in round 2"):
        c2.run(toy_config(), tmp_path, fails_later)
    assert Checkpoints(tmp_path / "checkpoints").rounds() == [2, 1]
    assert np.isfinite(c2.load(tmp_path).logits(np.zeros((1, 9, 9, 3), np.uint8), 0)).all()


def test_a_non_finite_logit_is_named():
    running = simulate(toy_config())
    state = running.init()
    heads = jax.tree.map(lambda leaf: leaf.at[1].set(np.inf), state.method.heads)
    with pytest.raises(c2.C2PromptError, match=r"A test logit .* is not finite after round 1"):
        running.evaluate(c2.RunState(2, replace(state.method, heads=heads)))


def test_a_folder_with_other_results_is_left_alone(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    for workdir, message in (
        (tmp_path, "not ours"),
        (tmp_path / "results.json", "not a writable folder"),
        ("gs://bucket/run", "is a URL"),
    ):
        with pytest.raises(c2.C2PromptError, match=message):
            c2.run(toy_config(), workdir)
    assert (tmp_path / "results.json").read_text() == "mine"
