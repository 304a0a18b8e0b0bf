"""Who works on what in one round.

A client's part of a task is a *holding*. Where each task has one client, holdings and tasks are numbered alike.
"""

from typing import NamedTuple, Protocol

import numpy as np


class _HasHoldings(Protocol):
    @property
    def holding_tasks(self) -> np.ndarray: ...


class Round(NamedTuple):
    """Who is doing what, in one round."""

    number: int
    phase: int
    in_phase: int
    active: np.ndarray  # [K] clients that have a holding
    joining: np.ndarray  # [K] those whose holding starts in this phase
    leaving: np.ndarray  # [K] those whose holding ends with this phase
    task_ids: np.ndarray  # [K] -1 for an inactive client
    holding_ids: np.ndarray  # [K] likewise
    class_counts: np.ndarray  # [K, Y] training images
    started: np.ndarray  # [H] holdings that have started
    new: np.ndarray  # [H] those that start in this phase
    ended: np.ndarray  # [H] those that have ended once this phase is over
    started_tasks: np.ndarray  # [T]
    unlabelled_images: np.ndarray | int = 0  # [K] of clients without labels, whose `class_counts` are zero

    @property
    def images(self) -> np.ndarray:
        """Each client's training images, [K], with labels or without."""
        return np.asarray(self.class_counts.sum(1) + self.unlabelled_images)

    @property
    def unlabelled(self) -> np.ndarray:
        """Boolean [K]."""
        return np.broadcast_to(np.asarray(self.unlabelled_images) > 0, self.active.shape)

    def by_task(self, federation: _HasHoldings) -> "Round":
        """The same round with `holding_ids`, `started`, `new` and `ended` given for tasks instead of holdings."""

        def any_holding(chosen: np.ndarray) -> np.ndarray:
            return np.isin(np.arange(len(self.started_tasks)), federation.holding_tasks[chosen])

        started = any_holding(self.started)
        new, ended = started & ~any_holding(self.started & ~self.new), started & ~any_holding(~self.ended)
        return self._replace(holding_ids=self.task_ids, started=started, new=new, ended=ended)
