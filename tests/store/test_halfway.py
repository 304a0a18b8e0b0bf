"""Runs that the release of format 2 left half finished end as that release ended them."""

import json
import tarfile
from dataclasses import dataclass

import numpy as np
import pytest

import c2prompt_jax as c2
from tests.colours import colours
from tests.halfway import CASES, logits_of
from tests.toys import ROOT, assert_agree

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_registered_methods(monkeypatch):
    monkeypatch.setattr("c2prompt_jax.methods.registry._USERS", {})


def unpack(name, folder):
    with tarfile.open(ROOT / "tests/samples/halfway-format-2.tar.xz") as archive:
        archive.extractall(folder, [each for each in archive if each.name.startswith(f"./{name}/")], filter="data")
    return folder / name


@pytest.mark.parametrize("name", CASES)
def test_it_resumes_and_agrees(name, tmp_path):
    case, workdir = CASES[name], unpack(name, tmp_path)
    config, expected = case.config(), np.load(workdir / "logits.npz")
    assert_agree(logits_of(workdir, case), expected["halfway"])
    assert c2.run(config, workdir, case.rule, data=colours()).report["notes"] == []
    assert_agree(logits_of(workdir, case) - expected["halfway"], expected["final"] - expected["halfway"], 1e-3)
    assert json.loads((workdir / "experiment.json").read_text())["stable_slots"] is False


@pytest.mark.parametrize("name", ["powder", "fed_l2p", "linear"])
def test_its_records_replay_and_its_kept_round_forks(name, tmp_path):
    case, workdir = CASES[name], unpack(name, tmp_path)
    recording, simulation = c2.Recording(workdir, data=colours()), c2.Simulation(case.config(), data=colours())
    assert_agree(recording.uploads(0).updates, simulation.round(simulation.init())[1].uploads.updates, 1e-3)
    assert recording.replay(c2.aggregation.fisher(), 0).accuracy > 0
    c2.fork(workdir, 1, tmp_path / "fork", data=colours())
    assert_agree(logits_of(tmp_path / "fork", case), np.load(workdir / "logits.npz")["final"])


def test_a_users_run_opens_after_its_name_has_gone_to_a_built_in(tmp_path):
    case, workdir = CASES["own_method"], unpack("own_method", tmp_path)
    with pytest.raises(c2.C2PromptError, match="your own method ewc, not the built-in"):
        c2.load(workdir)
    assert c2.methods.find(c2.methods.register(case.method).Settings.name) is case.method
    assert_agree(logits_of(workdir, case), np.load(workdir / "logits.npz")["halfway"])
    c2.run(case.config(), workdir, case.rule, data=colours())
    assert "ewc" in c2.report(workdir).tables()


def test_a_built_ins_run_is_not_opened_with_a_users_method_of_its_name(tmp_path):
    @c2.methods.register
    class Mine(CASES["own_method"].method):
        @dataclass(frozen=True)
        class Settings:
            name: str = "ncm"

    with pytest.raises(c2.C2PromptError, match="of the built-in method ncm"):
        c2.load(unpack("ncm", tmp_path))
