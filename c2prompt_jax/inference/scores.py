"""Accuracies, from the classes that models gave to images."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax.scenarios.plan import Plan, join

Score = dict[str, Any]


class Predictions(NamedTuple):
    """The real classes that one model gave to the images of one task, or to the held-out ones."""

    split: str
    task: int | None
    client: int | None  # If the model is one client's.
    rows: np.ndarray
    classes: np.ndarray  # With the task given, where the scenario gives it.
    task_free: np.ndarray | None  # Without it, if that was tested as well.
    within_task: np.ndarray | None = None  # Where the task is not given, the best of its classes by the same logits.


class Evaluation(NamedTuple):
    scores: dict[str, Score]
    guesses: list[Predictions]  # Real sites send none.


def percent(hits: np.ndarray) -> float | None:
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None


def second_guess(plan: Plan, task_free: bool) -> str | None:
    """The field of `Predictions` that a run fills besides `classes`, if any."""
    if plan.task_known:
        return "task_free" if task_free else None
    return "within_task" if len({frozenset(task.classes) for task in plan.tasks}) > 1 else None


def split_scores(
    guesses: list[Predictions], personal: list[Predictions], plan: Plan, labels: np.ndarray, phase: int
) -> dict[str, Score]:
    """The scores of one split by name. Where several models answered for a task, its score is their mean."""
    split = guesses[0].split
    scores = {split: _score(guesses, "classes", plan, labels)}
    scores[split]["client_accuracy"] = _client_accuracy([*guesses, *personal], plan, labels, phase)
    if guesses[0].client is not None:
        by_client = scores[split]["by_client"] = {}
        for each in guesses:
            by_client.setdefault(str(each.client), {})[str(each.task)] = percent(each.classes == labels[each.rows])
    for other in ("task_free", "within_task"):
        if getattr(guesses[0], other) is not None:
            scores[f"{split}_{other}"] = _score(guesses, other, plan, labels)
    return scores


def _score(guesses: list[Predictions], field: str, plan: Plan, labels: np.ndarray) -> Score:
    """Lists by task, with None for one that has not started, and the accuracy over all tasks' images together."""
    by_task = defaultdict(list)
    for each in guesses:
        by_task[each.task].append(each)
    truths = [labels[join([each.rows for each in of_task])] for of_task in by_task.values()]
    given = [join([getattr(each, field) for each in of_task]) for of_task in by_task.values()]
    recall = [_recall(task.classes, *pair) for task, *pair in zip(plan.tasks, truths, given, strict=False)]
    known = [[value for value in by_class if value is not None] for by_class in recall]
    waiting = [None] * (len(plan.tasks) - len(truths))
    return {
        "accuracy": [*(percent(truth == guess) for truth, guess in zip(truths, given, strict=True)), *waiting],
        "balanced_accuracy": [*(float(np.mean(values)) if values else None for values in known), *waiting],
        "pooled_accuracy": percent(join(truths) == join(given)),
        "recall": [*recall, *waiting],
    }


def _recall(classes: tuple[int, ...], truth: np.ndarray, given: np.ndarray) -> list[float | None]:
    return [percent(given[truth == label] == label) for label in classes]


def _client_accuracy(guesses: list[Predictions], plan: Plan, labels: np.ndarray, phase: int) -> list[float | None]:
    """Each client's accuracy under its own label distribution: recall, weighted by its training images so far.

    A client that has a model of its own is scored by that. A class without a test image is left out.
    """
    recall = {
        (each.task, each.client): np.array(
            _recall(plan.tasks[each.task].classes, labels[each.rows], each.classes), float
        )
        for each in guesses
        if each.task is not None
    }
    hits, images = np.zeros((2, plan.clients))
    for task, client, rows, first_phase, _ in plan.labelled_holdings:
        if first_phase <= phase:
            by_class = recall.get((task, client), recall.get((task, None)))
            assert by_class is not None
            counts = (labels[rows][:, None] == plan.tasks[task].classes).sum(0) * np.isfinite(by_class)
            hits[client] += counts @ np.nan_to_num(by_class)
            images[client] += counts.sum()
    return [float(hit / count) if count else None for hit, count in zip(hits, images, strict=True)]
