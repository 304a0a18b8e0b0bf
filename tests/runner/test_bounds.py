"""Each client alone, and all images at one client."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.neighbors import NearestCentroid

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.base.arrays import take
from c2prompt_jax.runner.engine import Engine
from tests.colours import SCENARIOS, colour_config, colours, scores
from tests.toys import assert_agree, assert_updates_agree, play, play_for_updates, simulate, toy_flags

EVEN = {"class_incremental": {"scenario__beta": 100}}  # So that a client alone has every class.


@pytest.mark.parametrize("mode", ["alone", "central"])
@pytest.mark.parametrize(
    ("method", "scenario"),
    [*(("ridge", name) for name in SCENARIOS), ("c2prompt", "overlapping"), ("fed_cprompt", "domains")],
)
@pytest.mark.slow
def test_a_bound_learns_resumes_and_loads(method, scenario, mode, tmp_path):
    config, data = colour_config(method, scenario, federation__mode=mode, **EVEN.get(scenario, {})), colours()
    result = c2.run(config, tmp_path, data=data)
    assert result.metrics["defined"]["avg"] >= 80
    assert mode == "central" or result.report["bytes"] == {"up": 0, "down": 0}
    (tmp_path / "results.json").unlink()
    shutil.rmtree(tmp_path / "checkpoints/round-0004")
    assert scores(c2.run(config, tmp_path, data=data)) == scores(result)

    model = c2.load(tmp_path, client=0 if mode == "alone" else None)
    own = np.isin(data.labels, model.task_classes[0])
    assert (np.take(model.task_classes[0], model.predict(data.images[own], 0)) == data.labels[own]).mean() >= 0.8
    with pytest.raises(c2.C2PromptError, match="`client`"):
        c2.load(tmp_path, client=None if mode == "alone" else 0)


def test_a_client_alone_is_a_run_of_its_images_only():
    together = simulate(
        colour_config("powder", federation__mode="alone", train__optimizer="sgd", scenario__beta=100), data=colours()
    )
    data = together.experiment.data
    tasks = tuple(replace(task, train={0: task.train[0]}) for task in data.plan.tasks)
    settings = replace(together.experiment.settings, federation=type(together.experiment.settings.federation)())
    only = replace(data, plan=replace(data.plan, tasks=tasks, clients=1))
    single = Engine(replace(together.experiment, settings=settings, data=only))
    (state, updates), (expected, expected_updates) = (play_for_updates(engine, 4) for engine in (together, single))
    assert_updates_agree(take(updates, 0), take(expected_updates, 0))
    assert_agree(state.method[0].pool, expected.method.pool, 1e-3)
    assert_agree(state.method[0].heads, expected.method.heads, 1e-3)


def test_alone_is_the_mean_of_the_clients_own_models_on_every_task():
    simulation = simulate(colour_config("ncm", federation__mode="alone", scenario__beta=0.05), data=colours())
    data, backbone = simulation.experiment.data, simulation.frozen.backbone

    def features(rows):
        return backbone.finish(backbone.embed(data.store.load(rows, data.centre, (8, 8)) / 255), 0)

    by_client = []
    for client in {holding.client for holding in data.plan.holdings}:
        rows = np.concatenate([holding.rows for holding in data.plan.holdings if holding.client == client])
        labels = data.catalogue.labels[rows]
        guess = (
            NearestCentroid().fit(features(rows), labels).predict if len(set(labels)) > 1 else lambda x, y=labels: y[0]
        )
        by_client.append([np.mean(guess(features(t.test)) == data.catalogue.labels[t.test]) for t in data.plan.tasks])
    found = simulation.evaluate(play(simulation, 4))["test"]["accuracy"]
    assert found == pytest.approx(100 * np.mean(by_client, axis=0))
    assert np.mean(found) < 70


def test_the_central_client_counts_an_image_once_in_the_class_distributions():
    def final(mode):
        config = colour_config("c2prompt_plus", "overlapping", federation__mode=mode)
        state = play(simulate(config, data=colours()), 3).method
        return state.class_moments, state.scatter

    assert_agree(final("central"), final("federated"), 1e-3)


def test_the_central_client_has_every_running_image():
    experiment = simulate(colour_config("linear", "overlapping", federation__mode="central"), data=colours()).experiment
    for phase, pooled in enumerate(experiment.trained_plan.tasks):
        running = [
            task.all_train for task in experiment.data.plan.tasks if task.first_phase <= phase <= task.last_phase
        ]
        assert sorted(pooled.train[0]) == sorted(np.concatenate(running))


@pytest.mark.parametrize("flag", ["--config.federation.mode=alone", "--config.federation.mode=central", "--yes"])
def test_a_dry_run_prices_them(flag, capsys):
    flags = [each for each in toy_flags("ridge") if "method." not in each]
    assert cli.main([*flags, flag, "--dry-run"]) == 0
    assert "Compute:" in capsys.readouterr().out


def test_a_phase_in_which_the_central_client_gets_nothing_new():
    config = colour_config("ncm", "domains", federation__mode="central", federation__leave_phases="1,2,1")
    before, after = c2.run(config, data=colours()).report["accuracy"]
    assert before == after


def test_references_of_tasks_with_unlike_numbers_of_clients():
    config = colour_config("linear", scenario__beta=0.05, scenario__clients=5, evaluation__references=True, seed=1)
    report = c2.run(config, data=colours()).report
    assert len({len(task["clients"]) for task in report["tasks"]}) == 2
    assert report["metrics"]["defined"]["ft"] is not None
