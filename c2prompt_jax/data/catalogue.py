"""A dataset's labels, splits and other columns, without pixels. Readers build it, and scenarios plan from it."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Split(IntEnum):
    TRAIN = 0
    TEST = 1
    VALIDATION = 2
    UNDECIDED = 3
    UNLABELLED = 4  # A training image of a client or domain that has no labels. Its entry in `labels` means nothing.


@dataclass(frozen=True)
class Catalogue:
    """Each array has one entry per image."""

    class_names: tuple[str, ...]
    labels: np.ndarray
    splits: np.ndarray
    order: np.ndarray | None = None  # The rows in the order in which `rows` lists them. None means 0, 1, 2, ...
    listed: bool = False  # Whether a published list fixes `order`. The overlapping scenario then does not shuffle.
    class_keys: tuple[str, ...] | None = None  # Published ids, such as WordNet's, where they differ from the names.
    groups: np.ndarray | None = None
    sites: np.ndarray | None = None
    phases: np.ndarray | None = None
    domains: np.ndarray | None = None

    def rows(self, split: Split) -> np.ndarray:
        order = np.arange(len(self.labels)) if self.order is None else self.order
        return order[self.splits[order] == split]

    def by_class(self, rows: np.ndarray) -> list[np.ndarray]:
        """`rows`, cut into one array for each class, in their order."""
        labels = self.labels[rows]
        ends = np.cumsum(np.bincount(labels, minlength=len(self.class_names)))
        return np.split(rows[np.argsort(labels, kind="stable")], ends[:-1])
