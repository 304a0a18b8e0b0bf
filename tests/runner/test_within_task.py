"""Where the task is not given, a run also says how well its logits choose among the task's own classes."""

import numpy as np
import pytest

import c2prompt_jax as c2
from tests.colours import colour_config, colours
from tests.pictures import garments
from tests.toys import simulate


@pytest.mark.parametrize("mode", ["federated", "alone", "central"])
def test_it_is_the_best_of_the_tasks_classes(mode, tmp_path):
    config, data = colour_config("ncm", federation__mode=mode, scenario__class_order="4,0,2,5,1,3"), garments()
    report, prepared = c2.run(config, tmp_path, data=data).report, simulate(config, data=data).experiment.data
    models = [c2.load(tmp_path, client=client) for client in (range(3) if mode == "alone" else [None])]
    for task, found in zip(prepared.plan.tasks, report["within_task"]["accuracy"][-1], strict=True):
        images, classes = prepared.store.load(task.test, prepared.centre, (8, 8)), np.array(task.classes)
        guesses = [classes[model.logits(images)[:, classes].argmax(1)] for model in models]
        assert found == pytest.approx(100 * np.mean(guesses == prepared.catalogue.labels[task.test]))
    assert report["within_task"]["metrics"]["defined"]["avg"] > report["metrics"]["defined"]["avg"]
    assert "Within the task" in c2.report(tmp_path).tables()


@pytest.mark.parametrize("scenario", ["overlapping", "domains"])
def test_it_is_left_out_where_the_task_is_given_or_says_nothing(scenario):
    assert c2.run(colour_config("ncm", scenario), data=colours()).report["within_task"] is None
