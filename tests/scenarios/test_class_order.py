"""The order in which classes arrive in the class-incremental scenario, and a first task of another size."""

import json
from dataclasses import replace

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.config import resolve, resolve_stored
from c2prompt_jax.data.catalogue import Catalogue
from c2prompt_jax.scenarios import class_incremental
from c2prompt_jax.study.groups import benchmarks_of
from c2prompt_jax.study.labels import value_text
from c2prompt_jax.study.runs import find_runs
from c2prompt_jax.study.sweeps import Grid, plan_cells
from tests.colours import colour_config, colours, scores

ANIMALS = ("ant", "bee", "cat", "dog", "eel", "fox", "Sea Lion")


def catalogue_of(names):
    labels = np.repeat(np.arange(len(names)), 5)
    return Catalogue(tuple(names), labels, (np.arange(len(labels)) % 5 >= 3).astype(int))


def settings_of(**fields):
    return resolve({"scenario": {"name": "class_incremental", "clients": 3, "phases": None, "min_images": 0} | fields})


def tasks_of(catalogue=None, seed=0, **fields):
    plan = class_incremental.plan(settings_of(**fields).scenario, catalogue or catalogue_of(ANIMALS), seed)
    return [task.classes for task in plan.tasks]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [(0, 1, 2), (3, 4), (5, 6)]),
        ({"class_order": " Labels "}, [(0, 1, 2), (3, 4), (5, 6)]),
        ({"class_order": "3,1,0,2"}, [(1, 3), (0, 2)]),
        ({"class_order": [3, 1, 0, 2]}, [(1, 3), (0, 2)]),
        ({"class_order": (3, "bee", np.int64(0), 2)}, [(1, 3), (0, 2)]),
        ({"class_order": np.array([3, 1, 0, 2])}, [(1, 3), (0, 2)]),
        ({"class_order": "[3, 1, 0, 02]"}, [(1, 3), (0, 2)]),
        ({"class_order": "sea_lion, CAT,0,fox"}, [(2, 6), (0, 5)]),
        ({"class_order": ["fox", "ant", "eel", "bee", "cat"], "classes_per_task": 2}, [(0, 5), (1, 4)]),
        ({"class_order": "6,5,4,3,2,1,0", "first_class": 3}, [(2, 3), (0, 1)]),
        ({"first_task_classes": 3, "classes_per_task": 2, "phases": 2}, [(0, 1, 2), (3, 4)]),
        ({"first_task_classes": 4}, [(0, 1, 2, 3), (4, 5, 6)]),
        ({"first_task_classes": 2, "phases": 3}, [(0, 1), (2, 3, 4), (5, 6)]),
        ({"first_task_classes": 4, "phases": 1}, [(0, 1, 2, 3)]),
        ({"first_task_classes": 3, "first_class": 1, "class_order": "2,6,0,4,5,1"}, [(0, 4, 6), (1, 5)]),
    ],
)
def test_tasks_worked_by_hand(fields, expected):
    assert tasks_of(**fields) == expected
    settings = settings_of(**fields)
    assert resolve_stored(json.loads(json.dumps(settings.to_dict()))) == settings


def test_fifty_classes_and_then_five_tasks_of_ten():
    catalogue = catalogue_of([f"class {label}" for label in range(100)])
    expected = [tuple(range(50)), *(tuple(range(start, start + 10)) for start in range(50, 100, 10))]
    assert tasks_of(catalogue, first_task_classes=50, phases=6) == expected
    assert tasks_of(catalogue, first_task_classes=50, classes_per_task=10) == expected
    assert len(tasks_of(catalogue, first_task_classes=50)) == 10


def test_an_entry_may_be_a_published_id_and_a_numeric_name_is_a_name():
    with_ids = replace(catalogue_of(ANIMALS), class_keys=tuple(f"n0{label}" for label in range(7)))
    assert tasks_of(with_ids, class_order="n05,bee,n00,2") == [(1, 5), (0, 2)]
    from_one = catalogue_of("12345")
    assert tasks_of(from_one, class_order="5,1,2,3") == [(0, 4), (1, 2)]
    with pytest.raises(c2.C2PromptError, match=r"Unknown class in scenario\.class_order: '0'"):
        tasks_of(from_one, class_order="0,1,2,3")


def test_a_seeded_order_uses_each_class_and_image_once_and_can_be_continued():
    catalogue, orders = catalogue_of([f"class {label}" for label in range(13)]), set()
    settings = settings_of(class_order="seeded", first_task_classes=5, classes_per_task=4).scenario
    for seed in range(20):
        plan = class_incremental.plan(settings, catalogue, seed)
        tasks = [task.classes for task in plan.tasks]
        assert (list(map(len, tasks)), sorted(sum(tasks, ()))) == ([5, 4, 4], list(range(13)))
        for task in plan.tasks:
            assert sorted(task.all_train) == [5 * label + image for label in task.classes for image in range(3)]
            assert sorted(task.test) == [5 * label + image for label in task.classes for image in (3, 4)]
        assert tasks_of(catalogue, seed, class_order="seeded", first_class=5, classes_per_task=4) == tasks[1:]
        orders.add(tuple(tasks))
    assert len(orders) == 20


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"class_order": "random"}, "must be labels, seeded, or a list"),
        ({"class_order": []}, "must be labels, seeded, or a list"),
        ({"class_order": "3,1,3,2"}, "repeats 3"),
        ({"class_order": "cat,1,2,0"}, "the class cat twice, as 'cat' and '2'"),
        ({"class_order": "cat,dgo,1,0"}, "Did you mean dog?"),
        ({"class_order": "7,1,2,0"}, "has 7, but the data's classes are numbered from 0 to 6"),
        ({"class_order": "-1,1,2,0"}, "has -1, but"),
        ({"class_order": "0,1,2,3,4,5,6,7"}, "lists 8 classes, but the data has 7"),
        ({"class_order": "3,1,0", "phases": 2}, "need 4, but scenario.class_order lists 3 classes"),
        ({"first_task_classes": 1}, "first_task_classes must be at least 2"),
        ({"first_task_classes": 8}, "need 8, but the data has 7"),
        ({"first_task_classes": 4, "phases": 3}, "A first task of 4 classes and 2 more of 2 classes need 8"),
    ],
)
def test_a_mistake_is_explained(fields, message):
    with pytest.raises(c2.C2PromptError) as refusal:
        tasks_of(**fields)
    assert message in str(refusal.value)


@pytest.mark.parametrize("method", ["ncm", "fed_coda"])
@pytest.mark.slow
def test_a_run_with_a_larger_first_task_learns_and_predicts_the_datas_own_labels(method, tmp_path):
    config, data = colour_config(method, scenario__first_task_classes=4), colours()
    config.scenario.class_order = [5, 1, 3, 2, 4, 0]
    result = c2.run(config, tmp_path, data=data)
    assert [task["classes"] for task in result.report["tasks"]] == [[1, 2, 3, 5], [0, 4]]
    assert result.report["accuracy"][0][0] > 90
    logits = c2.load(tmp_path).logits(data.images)
    for classes in np.array([1, 2, 3, 5]), np.array([0, 4]):
        rows = np.isin(data.labels, classes)
        assert np.mean(classes[logits[rows][:, classes].argmax(1)] == data.labels[rows]) > 0.9
    config.scenario.class_order = "5,1,3,2,4,0"
    assert scores(c2.run(config, tmp_path, data=data)) == scores(result)
    config.scenario.class_order = "seeded"
    with pytest.raises(c2.C2PromptError, match=r"scenario\.class_order is 'seeded', but was"):
        c2.run(config, tmp_path, data=data)


def test_padding_a_task_to_the_size_of_the_first_does_not_change_what_it_learns(tmp_path):
    data, logits = colours(), []
    for first, order in (4, "5,1,3,2,4,0"), (2, "5,1,4,0"):
        fields = {"scenario__clients": 1, "scenario__first_task_classes": first, "scenario__class_order": order}
        c2.run(colour_config("linear", **fields), tmp_path / order, data=data)
        logits.append(c2.load(tmp_path / order).logits(data.images)[:, [0, 4]])
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_an_unknown_class_is_refused_before_any_image_is_decoded(monkeypatch):
    monkeypatch.delattr("c2prompt_jax.data.store.ImageStore.prepare")
    with pytest.raises(c2.C2PromptError, match=r"Unknown class in scenario\.class_order: 'cat'"):
        c2.run(colour_config("ncm", scenario__class_order="0,1,2,cat"), data=colours())


def test_a_run_stored_without_the_fields_resumes(tmp_path):
    def stop(number, figures):
        if number == 1:
            raise KeyboardInterrupt

    config, data, resumed = colour_config("ncm"), colours(), []
    with pytest.raises(KeyboardInterrupt):
        c2.run(config, tmp_path, data=data, callback=stop)
    manifest = json.loads((tmp_path / "experiment.json").read_text())
    for name in ("class_order", "first_task_classes"):
        del manifest["config"]["scenario"][name], manifest["defaults"][f"scenario.{name}"]
    (tmp_path / "experiment.json").write_text(json.dumps(manifest))
    result = c2.run(config, tmp_path, data=data, callback=lambda number, figures: resumed.append(number))
    assert (resumed, scores(result)) == ([2, 3], scores(c2.run(config, data=data)))


def test_sweep_folders_keep_the_names_that_they_had_without_the_fields(tmp_path):
    grid = Grid("cifar100_fcil_small", ["ncm", "powder"], [0], {"scenario.beta": [0.1]})
    assert [cell.workdir.name for cell in plan_cells([grid], tmp_path)] == [
        "ncm-beta=0.1-seed0-aaca02ba",
        "powder-beta=0.1-seed0-ec8a9acb",
    ]


def test_a_report_averages_the_seeds_of_each_order(tmp_path):
    vary = {"scenario.class_order": ["seeded", (5, 1, 3, 2)]}
    cells = c2.sweep(colour_config("ncm"), tmp_path, seeds=[0, 1], vary=vary, data=colours())
    drawn = [[task["classes"] for task in cell.result.report["tasks"]] for cell in cells]
    assert drawn[0] != drawn[2]
    assert drawn[1] == drawn[3] == [[1, 5], [2, 3]]
    benchmarks = benchmarks_of(find_runs([tmp_path]))
    assert {each.title.rpartition("; ")[2]: [sorted(row.runs) for row in each.rows] for each in benchmarks} == {
        "scenario.class_order=seeded": [[0, 1]],
        "scenario.class_order=(5,1,3,2)": [[0, 1]],
    }
    assert "class_order=seeded" in c2.report(tmp_path).tables()


def test_a_report_tells_long_lists_apart_in_few_words():
    first, second = (value_text("scenario.class_order", [*map(str, range(99)), last]) for last in ("cat", "dog"))
    assert first != second
    assert first[8:] == second[8:] == " (0,1,2,3,4,5,...)"


def test_flags_vary_both_fields_and_refuse_too_few_classes_before_any_download(tmp_path, capsys):
    flags = ["sweep", "--config=cifar100_fcil:ncm", "--config.scenario.phases=2", f"--workdir={tmp_path}", "--dry-run"]
    flags += ["--vary", "scenario.class_order=labels,seeded,(3,1,0,2,9)", "--vary"]
    assert cli.main([*flags, "scenario.first_task_classes=none,3"]) == 0
    assert len(set(capsys.readouterr().out.split())) == 6
    assert cli.main([*flags, "scenario.first_task_classes=4"]) == 1
    assert "need 6, but scenario.class_order lists 5 classes" in capsys.readouterr().err
