"""Tasks that share a class share its test images, which are classified without the task only once."""

from dataclasses import replace

import numpy as np
import pytest

from c2prompt_jax.inference.trained import TrainedModel
from c2prompt_jax.runner.costs import Tracer, estimate_costs
from tests.toys import play, simulate, toy_config

SHARING = {"scenario__clients": 3, "scenario__phases": 2, "scenario__classes_per_task": 6}


@pytest.mark.parametrize(("mode", "batch"), [("federated", 1), ("federated", 7), ("alone", 7)])
def test_each_task_gets_the_answers_that_it_would_get_by_itself(mode, batch, monkeypatch):
    simulation = simulate(toy_config("powder", **SHARING, federation__mode=mode))
    state, evaluator, logits, told = play(simulation, 3), simulation.evaluator, TrainedModel.logits, []
    monkeypatch.setattr(evaluator, "_execution", replace(simulation.execution, test_batch=batch))
    monkeypatch.setattr(TrainedModel, "logits", lambda *given: told.append(given[4]) or logits(*given))
    found = simulation.evaluation(state).guesses
    without_task, with_task = told.count(None), len(told) - told.count(None)

    rows = np.concatenate([each.rows for each in found])
    assert without_task < with_task
    if batch == 1:
        assert (without_task, with_task) == (len(set(rows)), len(rows))
    models = {model.client: model for model in simulation.mode.models(state)}
    for each in found:
        assert np.array_equal(each.rows, simulation.experiment.data.plan.tasks[each.task].test)
        alone = evaluator.guess([(models[each.client], task) for task in (each.task, None)], each.rows)
        assert np.array_equal([each.classes, each.task_free], alone)
        assert len(set(each.task_free)) > 1


@pytest.mark.slow
def test_the_dry_run_counts_a_shared_image_once_without_the_task():
    def testing(task_free):
        simulation = simulate(toy_config("powder", **SHARING, evaluation__task_free=task_free))
        return simulation, estimate_costs(simulation).flops["testing"]

    (simulation, both), (_, only_told) = testing(True), testing(False)
    tasks = simulation.experiment.data.plan.tasks
    distinct = sum(len({row for task in tasks if task.first_phase <= phase for row in task.test}) for phase in (0, 1))
    predictor = simulation.mode.models(play(simulation, 1))[0].predictor
    assert both - only_told == distinct * Tracer(simulation.experiment, simulation.execution).test_flops(predictor)[1]
