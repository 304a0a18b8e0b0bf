"""A site that fails costs its own part of a round, and a run survives its server."""

import shutil
from unittest import mock

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.federation import participation
from tests.sites.federation import (
    ALIKE,
    SITES,
    Sites,
    assert_same_training,
    figures,
    refusal,
    simulate,
    write_sites,
)

from flwr.app import ConfigRecord, Message, RecordDict  # isort: skip
from c2prompt_jax.backends.flower.messages import content_of, payload_of  # isort: skip

SHARED = {"scenario.name": "class_incremental"}


def round_of(message):
    """Of a request for work."""
    if message.metadata.message_type.startswith("train"):
        return dict(payload_of(message.content).text["value"][2][1:])["now"]
    return None


def changed(change):
    def fault(message, answer):
        payload = payload_of(answer().content)
        return Message(content_of(change(payload)), reply_to=message)

    return fault


FAULTS = {
    "did not answer within": lambda message, answer: answer() and None,
    "switched off": lambda message, answer: refusal(message),
    "not finite": changed(lambda reply: reply._replace(arrays=[np.full_like(each, np.nan) for each in reply.arrays])),
    "values that are": changed(
        lambda reply: reply._replace(arrays=[np.full_like(each, 1e30) for each in reply.arrays])
    ),
    "other shapes": changed(lambda reply: reply._replace(arrays=[each[None] for each in reply.arrays])),
    "losses cannot": changed(lambda reply: reply._replace(text={"losses": {"a": "many"}})),
    "cannot be read": lambda message, answer: Message(RecordDict({"text": ConfigRecord({})}), reply_to=message),
}


@pytest.fixture(scope="module")
def with_a_dropout(tmp_path_factory):
    """A simulation in which client 1 drops out of round 1."""

    def attendance(settings, seed, number, active):
        return participation.Attendance(active, active & ((np.arange(3) != 1) | (number != 1)))

    folder = tmp_path_factory.mktemp("dropout")
    with mock.patch("c2prompt_jax.federation.server.attendance", attendance):
        return simulate(write_sites(folder / "images"), folder / "run", "config.py:linear", SHARED)


@pytest.mark.parametrize("reason", FAULTS)
def test_a_faulty_site_is_a_dropout_of_that_round(reason, sites, with_a_dropout, tmp_path):
    sites.meddle = lambda site, message, answer: (
        FAULTS[reason](message, answer) if (site, round_of(message)) == ("b", 1) else answer()
    )
    result = sites.run(tmp_path / "run", "config.py:linear", SHARED)
    assert [entry["clients"] for entry in result.report["rounds"]] == [[0, 1, 2], [0, 2], [0, 1], [0, 1]]
    assert reason in result.report["rounds"][1]["sites"]["absent"]["b"]
    assert figures(result) == figures(with_a_dropout)
    assert_same_training(result.workdir, with_a_dropout.workdir)


def test_a_site_that_dies_is_waited_for_once_in_a_round_and_returns_under_another_number(sites, tmp_path, own_methods):
    def meddle(site, message, answer):
        if site == "a" and round_of(message) == 1:
            sites.connect("b")
        return None if site == "b" and round_of(message) == 0 else answer()

    sites.meddle = meddle
    result = sites.run(tmp_path / "run", "own_code.py:mine")
    assert sum(site == "b" and round_of(message) == 0 for site, message, _ in sites.messages) == 1
    assert [list(entry["sites"]["absent"]) for entry in result.report["rounds"]] == [["b"], ["b"], [], []]


@pytest.mark.slow
def test_a_site_that_misses_the_ends_of_its_task_keeps_its_prompts_in_use(sites, tmp_path):
    sites.meddle = lambda site, message, answer: (
        None if site == "b" and "signatures" in message.content["text"]["json"] else answer()
    )
    result = sites.run(tmp_path / "run", "config.py:powder")
    assert [list(entry["sites"]["absent"]) for entry in result.report["rounds"]] == [["b"], [], ["b"], []]
    np.testing.assert_allclose(np.sum(result.report["matrices"]["R"], 1), 1, atol=1e-4)


def test_a_site_that_missed_a_rules_reset_starts_afresh_all_the_same(tmp_path):
    def attendance(settings, seed, number, active):
        return participation.Attendance(active, active & ((np.arange(3) != 1) | (number != 2)))

    images, fields = write_sites(tmp_path / "images", ALIKE), SHARED | {"aggregator.rule": "scaffold"}
    sites = Sites(images, tmp_path / "memory")
    sites.meddle = lambda site, message, answer: None if (site, round_of(message)) == ("b", 2) else answer()
    sites.run(tmp_path / "run", "config.py:linear", fields)
    with mock.patch("c2prompt_jax.federation.server.attendance", attendance):
        simulate(images, tmp_path / "one", "config.py:linear", fields)
    assert_same_training(tmp_path / "run", tmp_path / "one")


def test_a_site_that_misses_the_last_test_leaves_its_own_tasks_unscored(sites, tmp_path, capsys):
    def meddle(site, message, answer):
        is_last = message.metadata.message_type == "evaluate" and len(sites.messages) > 12
        return None if site == "c" and is_last else answer()

    sites.meddle = meddle
    result = sites.run(tmp_path / "run", "config.py:ridge", {"runtime.quiet": False})
    assert np.isnan(result.accuracy[-1]).tolist() == [False, False, True, False, False]
    assert list(result.report["sites"]["tests"][-1]["absent"]) == ["c"]
    assert "Site c was left out of the test after round 3" in capsys.readouterr().out
    assert "A site missed a test in run" in str(c2.report(tmp_path / "run"))


def test_with_nobody_answering_the_run_stops_and_resumes(sites, images, tmp_path):
    sites.meddle = lambda site, message, answer: None if round_of(message) == 2 else answer()
    with pytest.raises(c2.C2PromptError, match="No site answered in round 2"):
        sites.run(tmp_path / "run", "config.py:linear", SHARED)
    sites.meddle = None
    resumed = sites.run(tmp_path / "run", "config.py:linear", SHARED)
    assert figures(resumed) == figures(simulate(images, tmp_path / "one", "config.py:linear", SHARED))


@pytest.mark.slow
def test_a_killed_server_resumes_though_the_sites_had_written_their_memory(sites, images, tmp_path):
    def kill(site, message, answer):
        reply = answer()
        if site == "b" and round_of(message) == 3:
            raise KeyboardInterrupt
        return reply

    sites.meddle = kill
    with pytest.raises(KeyboardInterrupt):
        sites.run(tmp_path / "run", "config.py:ditto")
    sites.meddle = None
    for site in "abc":
        sites.connect(site)
    resumed, simulated = (
        sites.run(tmp_path / "run", "config.py:ditto"),
        simulate(images, tmp_path / "one", "config.py:ditto"),
    )
    assert figures(resumed) == figures(simulated)
    assert_same_training(resumed.workdir, simulated.workdir)
    # The personal models' losses follow from the memory alone.
    assert resumed.report["rounds"][3]["loss"] == pytest.approx(simulated.report["rounds"][3]["loss"], rel=1e-5)
    assert len(list((tmp_path / "memory/a").glob("*/memory/*"))) <= 4
    with pytest.raises(c2.C2PromptError, match="never leaves it"):
        c2.load(tmp_path / "run", client=0)

    shutil.rmtree(tmp_path / "memory/b")
    shutil.rmtree(tmp_path / "run/checkpoints/round-0004")
    again = sites.run(tmp_path / "run", "config.py:ditto")
    assert "memory is missing" in again.report["rounds"][3]["sites"]["absent"]["b"]


@pytest.mark.parametrize("scenario", ["overlapping", "class_incremental"])
def test_a_later_run_brings_new_classes_and_a_new_site(scenario, tmp_path):
    fields, first = {"scenario.name": scenario}, {"b": {0: (0, 1, 2)}, "c": {0: (1, 2)}}
    images = write_sites(tmp_path / "images", first)
    Sites(images, tmp_path / "memory").run(tmp_path / "first", "config.py:ridge", fields)
    continuing = fields | {"origin.workdir": tmp_path / "first"}
    with pytest.raises(c2.C2PromptError, match="No site has images that the earlier run lacked"):
        Sites(images, tmp_path / "memory").run(tmp_path / "second", "config.py:ridge", continuing)

    write_sites(images, {"b": {1: (3,)}, "a": {1: (4, 5)}})
    result = Sites(images, tmp_path / "memory").run(tmp_path / "second", "config.py:ridge", continuing)
    assert result.report["sites"]["names"] == ["b", "c", "a"]
    assert result.report["class_names"] == ["blue", "green", "red", "cyan", "magenta", "yellow"]
    # Ridge regression does not depend on how its images arrive.
    at_once, pixels = simulate(images, tmp_path / "one", "config.py:ridge", fields), np.zeros((2, 8, 8, 3), np.uint8)
    pixels[1] = 200
    models = c2.load(result.workdir), c2.load(at_once.workdir)
    np.testing.assert_allclose(*(each.logits(pixels)[:, np.argsort(each.class_names)] for each in models), atol=1e-3)
    assert result.report["pooled_accuracy"][-1] == at_once.report["pooled_accuracy"][-1]

    for changes, options in [({"data.test_share": 0.5}, {}), ({}, {"secure-aggregation": True})]:
        with pytest.raises(c2.C2PromptError, match=r"real sites cannot change it|had secure-aggregation=false"):
            Sites(images, tmp_path / "memory").run(
                tmp_path / "third", "config.py:ridge", continuing | changes, **options
            )
    next(images.glob("c/phase-0/train/*/*.png")).unlink()
    with pytest.raises(c2.C2PromptError, match="The images that c had in the earlier run have changed"):
        Sites(images, tmp_path / "memory").run(tmp_path / "third", "config.py:ridge", continuing)
    with pytest.raises(c2.C2PromptError, match="trained at real sites"):
        simulate(images, tmp_path / "fourth", "config.py:ridge", continuing)


def test_a_site_that_starts_in_a_later_phase_is_idle_until_then(tmp_path):
    images = write_sites(tmp_path / "images", SITES | {"c": {1: (0, 5)}})
    result = Sites(images, tmp_path / "memory").run(tmp_path / "run", "config.py:linear")
    assert [entry["clients"] for entry in result.report["rounds"]] == [[0, 1]] * 2 + [[0, 1, 2]] * 2
    assert figures(result) == figures(simulate(images, tmp_path / "one", "config.py:linear"))
