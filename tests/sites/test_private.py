"""The guarantee of a private run holds at real sites too."""

import json
import shutil

import pytest

import c2prompt_jax as c2
from tests.sites.federation import ALIKE, simulate, write_sites

pytest.importorskip("dp_accounting")

PRIVATE = {"scenario.name": "class_incremental", "privacy.epsilon": 8, "privacy.unit": "image"}


@pytest.fixture
def images(tmp_path):
    return write_sites(tmp_path / "images", ALIKE)


def test_the_server_is_told_nothing_of_the_training_images(sites, images, tmp_path):
    def stored(name):
        result = sites.run(tmp_path / name, "config.py:ridge", PRIVATE)
        manifest = json.loads((tmp_path / name / "experiment.json").read_text())
        manifest["sites"]["key"] = None
        return manifest, result.report["privacy"], result.report["rounds"]

    before = stored("all")
    assert before[1] == simulate(images, tmp_path / "one", "config.py:ridge", PRIVATE).report["privacy"]
    shutil.rmtree(images / "a/phase-0/train/red")
    next(images.glob("b/phase-1/train/*/*.png")).unlink()
    assert stored("fewer") == before


@pytest.mark.parametrize(("method", "unit"), [("ridge", "image"), ("linear", "client")])
def test_sites_never_see_a_second_release_of_a_round_that_was_not_saved(method, unit, sites, tmp_path):
    def tested_models():
        tests = [
            message for site, message, _ in sites.messages if (site, message.metadata.message_type) == ("a", "evaluate")
        ]
        return [[array.data for array in message.content["arrays"].values()] for message in tests]

    fields = PRIVATE | {"privacy.unit": unit}
    sites.meddle = lambda site, message, answer: None if message.metadata.message_type == "evaluate" else answer()
    with pytest.raises(c2.C2PromptError, match="No site answered in the test after round 0"):
        sites.run(tmp_path / "run", f"config.py:{method}", fields | {"scenario.rounds_per_phase": 1})
    sites.meddle = None
    sites.run(tmp_path / "run", f"config.py:{method}", fields | {"scenario.rounds_per_phase": 1})
    first, resumed, later = tested_models()
    assert first == resumed != later


def test_a_release_that_nobody_answered_is_asked_for_again(sites, tmp_path):
    fields = PRIVATE | {"privacy.epsilon": 1000}
    sites.meddle = lambda site, message, answer: answer() if message.metadata.message_type == "query" else None
    with pytest.raises(c2.C2PromptError, match="No site answered in round 0"):
        sites.run(tmp_path / "run", "config.py:ridge", fields)
    assert not (tmp_path / "run/releases").exists()
    sites.meddle = None
    assert sites.run(tmp_path / "run", "config.py:ridge", fields).report["pooled_accuracy"][0] > 70


def test_phases_with_the_same_test_images_stay_apart(sites, images, tmp_path):
    for site in "abc":
        shutil.rmtree(images / site / "phase-1")
        shutil.copytree(images / site / "phase-0", images / site / "phase-1")
    assert len(sites.run(tmp_path / "run", "config.py:ridge", PRIVATE).report["privacy"]["releases"]) == 2


def test_a_drawn_split_is_refused(sites, tmp_path):
    with pytest.raises(c2.C2PromptError, match="its data must come split"):
        sites.run(tmp_path / "run", "config.py:ridge", PRIVATE | {"data.validation_share": 0.3})
