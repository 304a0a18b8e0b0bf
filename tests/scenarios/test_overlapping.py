from itertools import combinations

import numpy as np
import pytest

from c2prompt_jax.base.messages import audience
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.scenarios import overlapping
from c2prompt_jax.scenarios.plan import check_plan


def catalogue_of(train_counts, listed=False):
    classes = np.arange(len(train_counts))
    labels = np.concatenate([np.repeat(classes, train_counts), np.repeat(classes, 3)])
    splits = np.repeat([Split.TRAIN, Split.TEST], [sum(train_counts), 3 * len(classes)])
    return Catalogue(tuple(f"class {label}" for label in classes), labels, splits, listed=listed)


@pytest.mark.parametrize("seed", range(5))
def test_the_papers_protocol(seed):
    counts = np.random.default_rng(seed).integers(38, 354, 200)
    catalogue = catalogue_of(counts, listed=True)
    plan = overlapping.plan(overlapping.Settings(), catalogue, seed)
    assert np.bincount([task.first_phase for task in plan.tasks]).tolist() == [5, 2, 2, 2, 2]
    assert all(sorted(plan.holdings_in(phase)) == list(range(5)) for phase in range(5))
    assert sum(task.last_phase - task.first_phase + 1 for task in plan.tasks) == 25
    for task in plan.tasks:
        assert len(set(task.classes)) == 20
        assert sorted(catalogue.labels[task.test]) == sorted(task.classes * 3)
        start, size, k = np.cumsum(counts) - counts, counts, task.first_phase
        expected = [start[c] + row for c in task.classes for row in range(k * size[c] // 5, (k + 1) * size[c] // 5)]
        assert task.all_train.tolist() == expected


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("share", [0.05, None])
def test_disjoint_slices_share_no_image(seed, share):
    settings = overlapping.Settings(classes_per_task=9, share=share, slicing="disjoint")
    plan = overlapping.plan(settings, catalogue_of([40] * 12), seed)
    assert not any(set(first.all_train) & set(second.all_train) for first, second in combinations(plan.tasks, 2))
    assert all(len(set(task.classes)) == 9 for task in plan.tasks)


def test_min_overlap_binds_every_task_to_an_earlier_one():
    settings = overlapping.Settings(clients=1, min_overlap=15)
    tasks = overlapping.plan(settings, catalogue_of([5] * 200), 0).tasks
    for index, task in enumerate(tasks[1:], 1):
        assert max(len(set(task.classes) & set(earlier.classes)) for earlier in tasks[:index]) >= 15


@pytest.mark.parametrize("classes", [2, 3, 7, 30, 400])
def test_automatic_sizes_use_most_images(classes):
    settings = overlapping.Settings(clients=3, phases=3, classes_per_task=None, share=None)
    plan = overlapping.plan(settings, catalogue_of([11] * classes), 0)
    assert sum(len(task.all_train) for task in plan.tasks) >= 0.9 * 11 * classes


def test_a_class_without_training_images_is_reported():
    catalogue = catalogue_of([10, 0, 10])
    plan = overlapping.plan(overlapping.Settings(clients=1, phases=1, classes_per_task=3), catalogue, 0)
    with audience(quiet=True) as listening:
        check_plan(plan, catalogue)
    assert "No training image for class 1 in task 0" in listening.notes[0]


def test_a_capped_test_set_draws_on_every_domain():
    labels, domains = np.tile([0, 1], 200), np.repeat(["clipart", "sketch"], 200)
    catalogue = Catalogue(("a", "b"), labels, np.tile([0, 0, 1, 1], 100), domains=domains)
    settings = overlapping.Settings(clients=1, phases=1, classes_per_task=2, max_test_per_class=10)
    assert set(domains[overlapping.plan(settings, catalogue, 0).tasks[0].test]) == {"clipart", "sketch"}
