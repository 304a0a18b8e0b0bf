"""A trained predictor, with what is needed to ask it about the run's tasks."""

from typing import NamedTuple

import numpy as np

from c2prompt_jax.base.arrays import Array
from c2prompt_jax.inference.forward import Frozen, predict
from c2prompt_jax.methods.predictor import Predictor
from c2prompt_jax.scenarios.timeline import Timeline


class TrainedModel(NamedTuple):
    """The server's model, or that of the central client or of a client alone, which number their tasks otherwise."""

    predictor: Predictor
    timeline: Timeline  # Of the federation that trained it.
    round: int  # The last that it was trained in.
    own_tasks: np.ndarray  # [T] the number in `timeline` of each of the run's tasks, or -1 if it has not trained it
    client: int | None = None  # If it is one client's.

    @property
    def phase(self) -> int:
        return self.round // self.timeline.rounds_per_phase

    def answers_for(self, task: int, task_known: bool) -> bool:
        """A client's model answers for its own tasks, or for all where the task is not given."""
        return bool(self.own_tasks[task] >= 0) or not task_known

    def logits(self, frozen: Frozen, inputs: Array | None, query: Array, task: int | None) -> Array:
        """As the predictor gives them. `task` is numbered as in the run."""
        return predict(frozen, self.predictor, inputs, query, None if task is None else int(self.own_tasks[task]))

    def columns(self, logits: np.ndarray, run: Timeline, task: int | None) -> np.ndarray:
        """[B, the task's classes] or [B, real classes], with -inf for a class that has had no training image."""
        seen = self.timeline.seen_classes(self.phase)
        if task is None:
            return np.where(seen, logits, -np.inf)
        own, classes = self.own_tasks[task], run.tasks[task].classes
        rows = [self.timeline.tasks[own].classes.index(label) for label in classes]
        return np.where(self.timeline.class_mask[own, rows] & seen[classes], logits[:, rows], -np.inf)
