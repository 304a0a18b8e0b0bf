"""How well a score tells two kinds of image apart. It should be higher for the `unknown` ones."""

import math

import numpy as np
from numpy.typing import ArrayLike


def auroc(known: ArrayLike, unknown: ArrayLike) -> float:
    """The percentage of pairs in which the unknown image scores higher. A tie counts half.

    >>> auroc([0.1, 0.4], [0.4, 0.8])
    87.5
    """
    ordered = np.sort(known)
    below = sum(np.searchsorted(ordered, np.asarray(unknown), side) for side in ("left", "right"))
    return float(100 * np.mean(below) / (2 * len(ordered)))


def fpr95(known: ArrayLike, unknown: ArrayLike) -> float:
    """The percentage of known images that are flagged by the highest threshold that flags 95 % of the unknown ones.

    >>> fpr95([0.1, 0.4], [0.4, 0.8])
    50.0
    """
    descending = np.sort(unknown)[::-1]
    threshold = descending[math.ceil(95 * len(descending) / 100) - 1]
    return float(100 * np.mean(np.asarray(known) >= threshold))


def tpr_at_one_percent(negatives: ArrayLike, positives: ArrayLike) -> float:
    """The percentage of positives that are flagged by the lowest threshold that flags at most 1 % of the negatives.

    >>> tpr_at_one_percent([0.1, 0.4], [0.4, 0.8])
    50.0
    """
    descending = np.sort(negatives)[::-1]
    return float(100 * np.mean(np.asarray(positives) > descending[len(descending) // 100]))
