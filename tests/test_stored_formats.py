"""A work directory of each stored format opens whole. The samples must never be written again."""

import json
import shutil

import numpy as np
import pytest

import c2prompt_jax as c2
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
