"""Continual-learning metrics of an accuracy matrix, in two conventions."""

import math

import numpy as np
from numpy.typing import ArrayLike

from c2prompt_jax.base.errors import C2PromptError, unknown

CONVENTIONS = ("defined", "published")


def summarize(
    accuracy: ArrayLike,
    first_phase: ArrayLike,
    last_phase: ArrayLike,
    reference: ArrayLike | None = None,
    convention: str = "defined",
) -> dict[str, float | None]:
    """The metrics of Appendix C.3, and the ACC and FGT of the survey literature.

    Args:
        accuracy: Percent after each phase, [phase, task], with NaN or None before a task starts.
        first_phase: The phase in which each task starts, [task].
        last_phase: The last phase in which each task is trained, [task].
        reference: The accuracy of each task trained alone, [phase, task], NaN where absent. FT and CT need it.
        convention: "defined" follows the paper's definitions, and "published" the script behind its tables.

    Returns:
        `avg`, `aia`, `fm`, `ft`, `bt`, `ct`, `acc` and `fgt`. One whose inputs are missing is None.

    >>> metrics = summarize([[80, None], [70, 90]], first_phase=[0, 1], last_phase=[0, 1])
    >>> metrics["avg"], metrics["bt"], metrics["ft"]
    (80.0, -5.0, None)
    """
    if convention not in CONVENTIONS:
        raise unknown("convention", convention, CONVENTIONS)
    scores = np.asarray(accuracy, float)
    alone = np.full_like(scores, np.nan) if reference is None else np.asarray(reference, float)
    first, last = np.asarray(first_phase, int), np.asarray(last_phase, int)
    _check_shapes(scores, alone, first, last)

    phases, tasks = len(scores), np.arange(len(first))
    when_ended = scores[last, tasks]
    if convention == "defined":
        forward = _mean(when_ended - alone[last, tasks])
        backward = _mean(scores[-1] - when_ended)
        combined = forward + backward
    else:
        forward = _published_forward_transfer(scores, alone, last)
        backward = _mean([_mean((scores[j] - when_ended)[last < j]) for j in range(phases) if (last < j).any()])
        combined = forward + backward * (phases - 1) / phases

    tested = [j for j in range(phases) if (first <= j).any()]
    metrics = {
        "avg": _mean(scores[-1]),
        "aia": _mean([_mean(scores[j, first <= j]) for j in tested]),
        "fm": _mean([_forgetting(scores, first, j) for j in tested]),
        "ft": forward,
        "bt": backward,
        "ct": combined,
        "acc": _mean(scores[-1]),
        "fgt": _mean((when_ended - scores[-1])[last < phases - 1]),
    }
    return {name: None if math.isnan(value) else value for name, value in metrics.items()}


def _check_shapes(scores: np.ndarray, alone: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
    if scores.ndim != 2 or alone.shape != scores.shape or not first.shape == last.shape == scores.shape[1:]:
        raise C2PromptError(
            "accuracy and reference must be [phase, task], and first_phase and last_phase [task], but their shapes "
            f"are {scores.shape}, {alone.shape}, {first.shape} and {last.shape}."
        )
    if not ((first >= 0) & (first <= last) & (last < len(scores))).all():
        raise C2PromptError(f"Every task needs 0 <= first_phase <= last_phase < {len(scores)}, the number of phases.")


def _mean(values: ArrayLike) -> float:
    return float(np.mean(np.asarray(values))) if np.size(values) else math.nan


def _forgetting(scores: np.ndarray, first: np.ndarray, phase: int) -> float:
    drops = [
        scores[start:phase, task].max() - scores[phase, task] if start < phase else 0.0
        for task, start in enumerate(first)
        if start <= phase
    ]
    return _mean(drops)


def _published_forward_transfer(scores: np.ndarray, alone: np.ndarray, last: np.ndarray) -> float:
    gains = []
    for phase in np.unique(last):
        # Powder's script compares the final phase with the tasks that ended in phase 0.
        baseline = 0 if phase == len(scores) - 1 else phase
        gains.append(_mean(scores[phase, last == phase]) - _mean(alone[baseline, last == baseline]))
    return _mean(gains)
