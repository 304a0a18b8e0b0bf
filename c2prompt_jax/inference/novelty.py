"""How well a run's models tell images of their classes from others, and the score from which an image is unknown."""

from collections.abc import Callable

import numpy as np

from c2prompt_jax.equations.detection import auroc, fpr95
from c2prompt_jax.inference.scores import Score
from c2prompt_jax.inference.trained import TrainedModel
from c2prompt_jax.scenarios.plan import Plan, join

Novelty = Callable[[TrainedModel, np.ndarray], np.ndarray]  # A model's scores of the images in these rows.


def known_and_unknown(model: TrainedModel, plan: Plan, labels: np.ndarray, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the started tasks' trained classes, and of the classes that the model has not been trained on.

    Where every task has the same classes, the held-out test images are the unknown ones.
    """
    seen = model.timeline.seen_classes(model.phase)
    started = np.unique(join([getattr(task, split) for task in plan.tasks if task.first_phase <= model.phase]))
    everything = np.unique(join([getattr(task, split) for task in plan.tasks]))
    classes_stay = len({frozenset(task.classes) for task in plan.tasks}) == 1
    unknown = plan.held_out if classes_stay and split == "test" else everything[~seen[labels[everything]]]
    return started[seen[labels[started]]], unknown


def detection(models: list[TrainedModel], novelty: Novelty, plan: Plan, labels: np.ndarray, split: str) -> Score:
    """AUROC and FPR95 in percent, or None without unknown images. Of several models, they are the means."""
    figures = []
    for model in models:
        known, unknown = known_and_unknown(model, plan, labels, split)
        if len(known) and len(unknown):
            scores = novelty(model, known), novelty(model, unknown)
            figures.append((auroc(*scores), fpr95(*scores)))
    return dict(zip(("auroc", "fpr95"), np.mean(figures, 0).tolist() if figures else (None, None), strict=True))


def thresholds(
    models: list[TrainedModel], novelty: Novelty, plan: Plan, labels: np.ndarray, known_share: float
) -> dict[str, float]:
    """By `threshold_key`, the lowest score that `known_share` of a model's known validation images do not exceed."""
    return {
        threshold_key(model.client): float(np.quantile(novelty(model, known), known_share, method="inverted_cdf"))
        for model in models
        if len(known := known_and_unknown(model, plan, labels, "validation")[0])
    }


def threshold_key(client: int | None) -> str:
    return "server" if client is None else str(client)
