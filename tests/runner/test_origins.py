"""Replaying a recorded round, forking a run, and continuing one."""

import shutil

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import aggregation as rules
from tests.colours import colour_config, colours, scores
from tests.toys import assert_agree, assert_identical, play, simulate

pytestmark = pytest.mark.slow


def recorded_config(**changes):
    return colour_config(
        "c2prompt", "overlapping", data__validation_share=0.2, scenario__max_train_per_class=5, **changes
    )


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    config = recorded_config(runtime__record_uploads=True, runtime__keep_rounds=1)
    return c2.run(config, tmp_path_factory.mktemp("recorded"), data=colours())


def test_a_replay_of_the_runs_own_rule_gives_the_runs_figures(recorded):
    recording = c2.Recording(recorded.workdir, data=colours())
    replay = recording.replay(None, 3)
    assert (recording.rounds, replay.split) == ([0, 1, 2, 3], "validation")
    assert replay.by_task == recorded.report["validation"]["accuracy"][-1]
    assert replay.diagnostics == pytest.approx(recorded.report["rounds"][3]["diagnostics"])
    assert_agree(replay.weights, np.array(recorded.report["matrices"]["W"]))

    simulation = simulate(recorded_config(), data=colours())
    assert_agree(recording.uploads(2), simulation.round(play(simulation, 2))[1].uploads, 1e-6)


def test_any_rule_can_be_replayed(recorded):
    recording, weights = (
        c2.Recording(recorded.workdir, data=colours()),
        np.array([[0.2, 0.8, 0], [0, 1, 0], [0.5, 0, 0.5]]),
    )
    assert_agree(recording.replay(lambda uploads: rules.mix(weights, uploads.prompts), 0).weights, weights)
    for rule in (rules.fisher(), rules.fedadam(0.5)):
        simulation = simulate(recorded_config(), rule, colours())
        state, replay = play(simulation, 1), recording.replay(rule, 0)
        assert_agree(replay.prompts["P"], state.method.pool["P"][:3])
        assert replay.by_task == simulation.evaluate(state)["validation"]["accuracy"]
    with pytest.raises(c2.C2PromptError, match="must train again"):
        recording.replay(rules.fedprox(), 0)
    with pytest.raises(c2.C2PromptError, match="Choose from: 0, 1, 2, 3"):
        recording.replay(None, 4)
    with pytest.raises(c2.C2PromptError, match="needs them again"):
        c2.Recording(recorded.workdir)
    with pytest.raises(c2.C2PromptError, match="no longer those"):
        c2.Recording(recorded.workdir, data=colours(seed=1))


def test_a_fork_is_a_run_whose_rule_changes_at_that_round(recorded, tmp_path):
    assert scores(c2.fork(recorded.workdir, 1, data=colours())) == scores(recorded)
    source = c2.run(recorded_config(runtime__keep_rounds=1), tmp_path / "source", data=colours()).workdir
    forked = c2.fork(source, 1, tmp_path / "fork", rules.fedavgm(), data=colours())
    switching = c2.run(
        recorded_config(), aggregator=rules.schedule({0: rules.class_aware(), 1: rules.fedavgm()}), data=colours()
    )
    losses = [[entry["loss"] for entry in each.report["rounds"]] for each in (forked, switching, recorded)]
    steps = [
        [entry["diagnostics"]["step_length"] for entry in each.report["rounds"][1:]] for each in (forked, switching)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert steps[0] == pytest.approx(steps[1], rel=1e-3)
    assert losses[0] != pytest.approx(losses[2], rel=1e-3)

    shutil.rmtree(source)
    (tmp_path / "fork/results.json").unlink()
    assert scores(c2.run(forked.report["config"], tmp_path / "fork", rules.fedavgm(), data=colours())) == scores(forked)


def test_a_fork_knows_its_origin_by_content(tmp_path):
    config = colour_config("linear", runtime__keep_rounds=1)
    c2.run(config, tmp_path / "first", data=colours())
    forked = c2.fork(tmp_path / "first", 1, tmp_path / "fork", data=colours())
    assert (
        c2.fork((tmp_path / "first").rename(tmp_path / "moved"), 1, tmp_path / "fork", data=colours()).report
        == forked.report
    )
    c2.run(config, tmp_path / "first", rules.median(), data=colours())
    with pytest.raises(c2.C2PromptError, match="is another experiment"):
        c2.fork(tmp_path / "first", 1, tmp_path / "fork", data=colours())


def test_a_fork_under_the_same_rule_keeps_its_memory(tmp_path):
    whole = c2.run(colour_config("linear", runtime__keep_rounds=1), tmp_path, rules.fedadam(), data=colours())
    assert scores(c2.fork(tmp_path, 1, aggregator=rules.fedadam(), data=colours())) == scores(whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"origin__round": 4}, "rounds are 0 to 3"),
        ({"origin__round": 2}, "It has: 1, 3, 4"),
        ({"origin__round": 1, "seed": 1}, "may change only the rule.*\n  seed is 1"),
        ({"method__components": 4}, "keeps the method.*\n  method.components is 4"),
        ({"federation__mode": "alone"}, "federation.mode=federated"),
    ],
)
def test_an_origin_that_does_not_fit_is_refused(recorded, changes, message, tmp_path):
    with pytest.raises(c2.C2PromptError, match=message):
        c2.run(recorded_config(origin__workdir=str(recorded.workdir), **changes), tmp_path / "run", data=colours())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["ridge", "linear"])
def test_a_continuation_with_new_classes_and_clients(method, tmp_path):
    data = [colours(range(4)), colours([3, 4, 5], seed=1)]
    first = c2.run(colour_config(method), tmp_path / "first", data=data[0])
    config = colour_config(method, origin__workdir=str(tmp_path / "first"), scenario__phases=1, scenario__clients=4)
    result = c2.run(config, tmp_path / "second", data=data)
    assert [task["class_names"] for task in result.report["tasks"]] == [["0", "1"], ["2", "3"], ["3", "4", "5"]]
    assert (result.report["tasks"][2]["clients"], result.report["rounds"][:4]) == ([0, 1, 2, 3], first.report["rounds"])
    np.testing.assert_equal(result.accuracy[:2, :2], first.accuracy)
    assert (c2.load(tmp_path / "second").predict(colours().images) == colours().labels).mean() > (
        0.95 if method == "ridge" else 0.6
    )
    with pytest.raises(c2.C2PromptError, match="continues have changed"):
        c2.run(config, data=[colours(range(4), seed=2), data[1]])
    with pytest.raises(c2.C2PromptError, match="a list with an entry for each of the 2 runs"):
        c2.run(config, data=data[1])


@pytest.mark.parametrize("method", ["lorm", "ewc", "fedweit", "fed_mos"])
def test_a_baseline_continues_from_the_model_that_it_had(method, tmp_path):
    """Their states have axes over phases, classes, tasks, holdings and clients, which all grow."""
    data, images = [colours(), colours([0, 1, 2], seed=1)], colours().images[::17]
    c2.run(colour_config(method), tmp_path, data=data[0])
    config = colour_config(method, origin__workdir=str(tmp_path), scenario__phases=1, scenario__clients=4)
    simulation = simulate(config, data=data)
    assert_agree(simulation.model(simulation.init()).logits(images), c2.load(tmp_path).logits(images))
    assert simulation.evaluate(play(simulation, 2))["test_within_task"]["accuracy"][-1] >= 80


def test_a_continuation_keeps_the_slots_and_heads_of_earlier_tasks(recorded):
    config = recorded_config(origin__workdir=str(recorded.workdir), scenario__phases=1, scenario__clients=4, seed=5)
    simulation = simulate(config, data=[colours(), colours(seed=1)])
    before, after = simulation.init(), play(simulation, 2)
    assert (before.rounds_done, after.rounds_done, len(after.method.pool["P"])) == (4, 6, 8)
    assert_identical(after.method.pool["P"][:4], before.method.pool["P"][:4])
    assert_identical(
        simulation.model(before).logits(colours().images[:3], 1),
        c2.load(recorded.workdir).logits(colours().images[:3], 1),
    )
    assert min(simulation.evaluate(after)["test"]["accuracy"]) >= 80


def test_an_unfinished_run_cannot_be_continued(recorded, tmp_path):
    shutil.rmtree(shutil.copytree(recorded.workdir, tmp_path / "run") / "checkpoints/round-0004")
    with pytest.raises(c2.C2PromptError, match="has not finished"):
        c2.run(recorded_config(origin__workdir=str(tmp_path / "run")), data=colours())
