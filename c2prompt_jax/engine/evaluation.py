"""Scores the server's model on the test and validation images of every started task."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from c2prompt_jax.arrays import Array
from c2prompt_jax.engine import inference
from c2prompt_jax.engine.execution import Execution
from c2prompt_jax.engine.experiment import PreparedData
from c2prompt_jax.engine.steps import Frozen
from c2prompt_jax.engine.timeline import Timeline
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.methods.interface import Predictor, Round
from c2prompt_jax.scenarios.plan import join

Score = dict[str, Any]


class Evaluator:
    """Test images are streamed. Their queries and first-block inputs never change, and are kept while they fit."""

    def __init__(self, frozen: Frozen, execution: Execution, data: PreparedData) -> None:
        self._frozen, self._execution, self._data = frozen, execution, data
        self._queries: dict[bytes, Array] = {}
        self._hidden: dict[bytes, Array] = {}
        shape = frozen.backbone.architecture
        query_bytes = sum(len(rows) + execution.test_batch for rows in data.plan.tested) * shape.width * 4
        self._keeps_queries = query_bytes <= execution.test_bytes
        self._hidden_bytes = execution.test_bytes - query_bytes if frozen.first_block else 0

    def scores(
        self, predictor: Predictor, now: Round, task_free: bool, report: Callable[[float], None]
    ) -> dict[str, Score]:
        """A score for `test` and any `validation` data and, with `task_free`, each again as `..._task_free`."""
        plan, timeline = self._data.plan, self._data.timeline
        splits = ["test", "validation"] if any(len(task.validation) for task in plan.tasks) else ["test"]
        started = np.flatnonzero(now.started_tasks).tolist()
        predictor = self._execution.devices.put(predictor)
        scores = {}
        for split in splits:
            rows = [getattr(plan.tasks[task], split) for task in started]
            guesses = []
            for task in started:
                report((splits.index(split) + task / len(started)) / len(splits))
                guesses.append(self.guess(predictor, timeline, now, rows[task], [task, None] if task_free else [task]))
            for suffix, by_task in zip(("", "_task_free"), zip(*guesses, strict=True), strict=False):
                scores[split + suffix] = self._score(rows, list(by_task))
        return scores

    def guess(
        self, predictor: Predictor, timeline: Timeline, now: Round, rows: np.ndarray, tasks: list[int | None]
    ) -> list[np.ndarray]:
        """The real class that each image is given, once for each of `tasks`."""
        guesses: list[list[np.ndarray]] = [[] for _ in tasks]
        for hidden, query, count in self._batches(rows):
            for task, so_far in zip(tasks, guesses, strict=True):
                padded = inference.predict(self._frozen, predictor, hidden, query, task)
                logits = self._execution.devices.fetch(padded)[:count]
                if not np.isfinite(logits).all():
                    told = "without a task" if task is None else f"of task {task}"
                    raise C2PromptError(f"A test logit {told} is not finite after round {now.number}.")
                best = inference.mask_unlearned(logits, timeline, now.phase, task).argmax(1)
                so_far.append(best if task is None else timeline.task_classes[task, best])
        return [join(parts) for parts in guesses]

    def release(self) -> None:
        """Gives up the memory of the kept first-block inputs, for good."""
        self._hidden, self._hidden_bytes = {}, 0

    def accuracy(self, rows: np.ndarray, guesses: np.ndarray) -> float | None:
        return _percent(guesses == self._data.catalogue.labels[rows])

    def _batches(self, rows: np.ndarray) -> Iterator[tuple[Array, Array, int]]:
        size, devices, centre = self._execution.test_batch, self._execution.devices, self._data.centre
        read = partial(self._data.store.load, form=centre, shape=(centre.size, centre.size))
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            key = batch.tobytes()
            hidden, query = self._hidden.get(key), self._queries.get(key)
            if hidden is None:
                padded = np.pad(batch, (0, size - len(batch)), constant_values=-1)
                images = devices.load(
                    padded, (centre.size, centre.size, 3), read, devices.sharding(("clients", "batch"))
                )
                hidden = inference.encode(self._frozen, images)
                if hidden.nbytes <= self._hidden_bytes:
                    self._hidden[key] = hidden
                    self._hidden_bytes -= hidden.nbytes
            if query is None:
                query = inference.query_of(self._frozen, hidden)
                if self._keeps_queries:
                    self._queries[key] = query
            yield hidden, query, len(batch)

    def _score(self, rows: list[np.ndarray], guesses: list[np.ndarray]) -> Score:
        """Lists by task, with None for one that has not started, and the accuracy over all tasks' images together."""
        labels, tasks = self._data.catalogue.labels, self._data.plan.tasks
        waiting = [None] * (len(tasks) - len(rows))
        recall = [
            [_percent(guessed[labels[tested] == label] == label) for label in task.classes]
            for task, tested, guessed in zip(tasks, rows, guesses, strict=False)
        ]
        known = [[value for value in by_class if value is not None] for by_class in recall]
        return {
            "accuracy": [*map(self.accuracy, rows, guesses), *waiting],
            "balanced_accuracy": [*(float(np.mean(values)) if values else None for values in known), *waiting],
            "pooled_accuracy": self.accuracy(join(rows), join(guesses)),
            "recall": [*recall, *waiting],
        }


def _percent(hits: np.ndarray) -> float | None:
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None
