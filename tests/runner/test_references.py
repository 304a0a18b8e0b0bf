from dataclasses import replace

import jax
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.base.arrays import take
from c2prompt_jax.runner import references
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.store.checkpoints import Checkpoints
from tests.toys import (
    assert_agree,
    assert_updates_agree,
    play,
    play_for_updates,
    simulate,
    toy_config,
    watching_updates,
)

pytestmark = pytest.mark.slow

SGD = {"train__optimizer": "sgd", "train__learning_rate": 0.05}


def test_a_reference_is_the_task_run_alone(tmp_path):
    together = simulate(toy_config(**SGD))
    checkpoints = Checkpoints(tmp_path)
    with watching_updates() as updates:
        accuracy = references.train_references(together, references.reference_servers(together), checkpoints)

    # Draws depend on the client, and of the references only the first has the number that it would have alone.
    experiment, task = together.experiment, together.experiment.data.plan.tasks[0]
    data = replace(
        experiment.data, plan=replace(experiment.data.plan, tasks=(task,), clients=1, phases=task.last_phase + 1)
    )
    alone = Engine(replace(experiment, data=data))
    first, (last, expected_updates) = play(alone, 1), play_for_updates(alone, data.timeline.rounds)
    assert_updates_agree(take(updates[: alone.rounds], 0), take(expected_updates, 0))
    assert [accuracy[name][0] for name in ("one_round", "all_rounds")] == [
        alone.evaluate(s)["test"]["accuracy"][0] for s in (first, last)
    ]
    stored = checkpoints.restore([alone.init().method] * len(together.timeline.tasks)).state[0]
    assert_agree((stored.pool, stored.heads), (last.method.pool, last.method.heads), 1e-3)


def test_references_resume_and_fill_both_conventions(tmp_path, monkeypatch):
    config = toy_config(**SGD, evaluation__references=True)
    unbroken = c2.run(config)
    assert c2.run(toy_config(**SGD), tmp_path).metrics["defined"]["ft"] is None

    def interrupt(message):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(references, "say", interrupt)
        with pytest.raises(KeyboardInterrupt):
            c2.run(config, tmp_path)
    assert Checkpoints(tmp_path / "references").rounds() == [1]
    result = c2.run(config, tmp_path)
    assert result.metrics == unbroken.metrics

    last, alone = np.array([task["last_phase"] for task in result.report["tasks"]]), result.report["references"]
    at_the_end = result.accuracy[last, range(len(last))]
    assert result.metrics["defined"]["ft"] == pytest.approx(np.mean(at_the_end - alone["all_rounds"]))
    gains = [at_the_end[last == j].mean() - np.mean(alone["one_round"], where=last == j % 2) for j in range(3)]
    assert result.metrics["published"]["ft"] == pytest.approx(np.mean(gains))
    assert None not in (result.metrics["defined"]["ct"], result.metrics["published"]["ct"])


def test_validation_images_are_scored_and_never_trained_on():
    config = toy_config(**SGD, data__validation_share=0.1)
    plan = simulate(config).experiment.data.plan
    assert set(np.concatenate([task.validation for task in plan.tasks])).isdisjoint(
        np.concatenate([h.rows for h in plan.holdings])
    )
    assert {len(task.validation) for task in plan.tasks} == {4 * 6}
    report = c2.run(config).report
    assert report["validation"]["metrics"]["defined"]["avg"] == pytest.approx(
        np.mean(report["validation"]["accuracy"][-1])
    )
    assert report["validation"]["accuracy"] != report["accuracy"]


def test_an_aggregator_that_needs_every_client_is_refused_before_training():
    def three_clients(uploads):
        return c2.aggregation.mix(
            np.eye(3)[::-1], jax.tree.map(lambda leaf: leaf.reshape(3, *leaf.shape[1:]), uploads.prompts)
        )

    with pytest.raises(c2.C2PromptError, match="runs the aggregator on each task alone"):
        c2.run(toy_config(evaluation__references=True), aggregator=three_clients)
