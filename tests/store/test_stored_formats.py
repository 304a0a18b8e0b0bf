"""A work directory of each stored format opens whole. The samples must never be written again."""

import json
import shutil

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.base.arrays import named_leaves
from tests.colours import colour_config, colours
from tests.pictures import fashion
from tests.toys import ROOT


@pytest.fixture
def workdir(tmp_path):
    return shutil.copytree(ROOT / "tests/samples/workdir-format-1", tmp_path / "run")


def test_it_gives_its_results_and_its_model(workdir):
    stored = json.loads((workdir / "results.json").read_text())
    assert c2.run(stored["config"], workdir).report == stored
    images, labels = fashion()
    model = c2.load(workdir)
    rows = np.concatenate([np.flatnonzero(labels == label)[60:65] for label in model.task_classes[1]])
    hits = np.array(model.task_classes[1])[model.predict(images[rows], 1)] == labels[rows]
    assert 100 * hits.mean() == pytest.approx(stored["accuracy"][-1][1])


@pytest.mark.slow
def test_it_resumes(workdir):
    stored = json.loads((workdir / "results.json").read_text())
    (workdir / "results.json").unlink()
    shutil.rmtree(workdir / "checkpoints/round-0002")
    resumed = c2.run(stored["config"], workdir).report
    assert resumed["rounds"][0] == stored["rounds"][0]
    assert resumed["rounds"][1]["loss"] == pytest.approx(stored["rounds"][1]["loss"], rel=1e-3)
    assert (resumed["references"], resumed["notes"]) == (stored["references"], [])


def test_a_later_format_asks_for_an_upgrade(workdir):
    (workdir / "experiment.json").write_text('{"format": 99}')
    with pytest.raises(c2.C2PromptError, match="has format 99"):
        c2.load(workdir)


@pytest.fixture
def second(tmp_path):
    """A sweep's one run, with a rule's memory, a kept round, recorded rounds and an export."""
    return shutil.copytree(ROOT / "tests/samples/workdir-format-2", tmp_path / "run")


def test_format_2_resumes_with_its_rules_memory(second):
    stored = json.loads((second / "results.json").read_text())
    assert c2.run(stored["config"], second).report == stored
    (second / "results.json").unlink()
    shutil.rmtree(second / "checkpoints/round-0002")
    assert "unfinished: 1 of 2 rounds" in str(c2.report(second))
    resumed = c2.run(stored["config"], second).report
    assert (resumed["accuracy"], resumed["notes"]) == (stored["accuracy"], [])
    assert resumed["rounds"][1]["diagnostics"] == pytest.approx(stored["rounds"][1]["diagnostics"], rel=1e-3)


def test_format_2_is_forked_replayed_and_exported(second):
    stored, (images, labels) = json.loads((second / "results.json").read_text()), fashion()
    assert c2.fork(second, 1, aggregator=c2.aggregation.fedavgm()).report["accuracy"] == stored["accuracy"]
    assert c2.Recording(second).replay(c2.aggregation.fedavgm(), 0).by_task == stored["accuracy"][0]
    rows = np.concatenate([np.flatnonzero(labels == label)[60:65] for label in range(4)])
    for model in (c2.load(second), c2.load(second / "export")):
        assert 100 * (model.predict(images[rows]) == labels[rows]).mean() == pytest.approx(
            stored["pooled_accuracy"][-1]
        )


def test_format_3_resumes_with_its_clients_memory(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/samples/workdir-format-3", tmp_path / "run")
    stored, predictions = json.loads((workdir / "results.json").read_text()), (workdir / "predictions.csv").read_text()
    assert c2.run(stored["config"], workdir).report == stored
    for name in ("results.json", "predictions.csv"):
        (workdir / name).unlink()
    shutil.rmtree(workdir / "checkpoints/round-0002")
    resumed = c2.run(stored["config"], workdir).report
    assert resumed["rounds"][1]["loss"] == pytest.approx(stored["rounds"][1]["loss"], rel=1e-4)
    assert (resumed["client_accuracy"], resumed["notes"]) == (stored["client_accuracy"], [])
    assert (workdir / "predictions.csv").read_text() == predictions
    assert c2.Recording(workdir).replay(None, 0).by_task == stored["accuracy"][0]


@pytest.mark.slow
def test_format_1_is_continued(workdir):
    config = json.loads((workdir / "results.json").read_text())["config"]
    result = c2.run(config | {"seed": 1, "origin": {"workdir": str(workdir)}, "evaluation": {}})
    assert result.accuracy.shape == (4, 4)


@pytest.mark.parametrize(
    ("method", "names"),
    [
        ("fed_l2p", "pool-K pool-P heads-bias heads-weight past_uses uses"),
        ("fed_dual", "prompts-K prompts-P prompts-shared heads-bias heads-weight"),
        ("fed_cprompt", "pool-A pool-K pool-P heads-bias heads-weight phase_pool-A phase_pool-K phase_pool-P"),
        ("linear", "bias weight"),
        (
            "c2prompt_plus",
            "pool-A pool-K pool-P heads-bias heads-weight signatures covered relations trained_relations self_relation "
            "class_moments-mean class_moments-variance class_moments-images scatter compensation",
        ),
        ("ridge", "statistics-gram statistics-images statistics-sums head-bias head-weight"),
    ],
)
def test_the_names_of_a_methods_arrays_are_part_of_the_format(method, names):
    """The state's come first, and then those of the clients' memory."""
    state = c2.Simulation(colour_config(method), data=colours()).init()
    assert [*named_leaves(state.method), *named_leaves(state.clients)] == names.split()
