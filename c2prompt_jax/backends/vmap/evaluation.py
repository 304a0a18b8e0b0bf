"""Scores the server's model on the test and validation images of every started task."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from c2prompt_jax.backends.vmap import tracing
from c2prompt_jax.backends.vmap.features import FrozenFeatures
from c2prompt_jax.backends.vmap.mesh import held_here
from c2prompt_jax.backends.vmap.planner import Execution
from c2prompt_jax.backends.vmap.steps import Frozen
from c2prompt_jax.base.arrays import Array
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.inference import forward
from c2prompt_jax.inference.forward import TrainedModel
from c2prompt_jax.runner.preparation import PreparedData
from c2prompt_jax.scenarios.plan import join, no_rows

Score = dict[str, Any]


class Evaluator:
    """Test images are streamed. Their queries and first-block inputs never change, and are kept while they fit."""

    def __init__(
        self, frozen: Frozen, execution: Execution, data: PreparedData, features: FrozenFeatures, tests: bool = True
    ) -> None:
        """Unless it `tests`, no test or held-out image is classified, and the test scores are None."""
        self._frozen, self._execution, self._data, self._tests = frozen, execution, data, tests
        self._features = features
        self._queries: dict[bytes, np.ndarray] = {}
        self._hidden: dict[bytes, Array] = {}
        shape = frozen.backbone.architecture
        query_bytes = sum(len(rows) + execution.test_batch for rows in data.plan.tested) * shape.width * 4
        self._keeps_queries = query_bytes <= execution.test_bytes
        self._hidden_bytes = execution.test_bytes - query_bytes if frozen.first_block else 0

    @property
    def splits(self) -> list[str]:
        return ["test", "validation"] if any(len(task.validation) for task in self._data.plan.tasks) else ["test"]

    def scores(
        self, respondents: list[TrainedModel], task_free: bool, report: Callable[[float], None]
    ) -> dict[str, Score]:
        scores: dict[str, Score] = {}
        for index, split in enumerate(self.splits):
            within = partial(lambda done, share: report((done + share) / len(self.splits)), index)
            scores |= self.split_scores(respondents, split, task_free, within)
        if self._tests and len(unseen := self._data.plan.held_out):
            guesses = self.guess([(respondent, None) for respondent in self._placed(respondents)], unseen)
            scores["held_out"] = {
                "name": self._data.plan.held_out_name,
                "accuracy": self.accuracy(np.tile(unseen, len(guesses)), join(guesses)),
            }
        return scores

    def split_scores(
        self,
        respondents: list[TrainedModel],
        split: str,
        task_free: bool,
        report: Callable[[float], None] = lambda share: None,
    ) -> dict[str, Score]:
        """Several respondents are clients alone, and a score is their mean.

        Where tasks are known, each answers for its own. Otherwise each answers for all, as the server would have to.
        """
        plan, respondents = self._data.plan, self._placed(respondents)
        tasks = [task for task in plan.tasks if task.first_phase <= respondents[0].phase]
        told = {split: plan.task_known} | ({f"{split}_task_free": False} if task_free and plan.task_known else {})
        rows: list[np.ndarray] = []
        guesses: dict[str, list[np.ndarray]] = {name: [] for name in told}
        by_client: dict[str, dict[str, float | None]] = {}
        for index, task in enumerate(tasks):
            report(index / len(tasks))
            asked = [each for each in respondents if each.own_tasks[index] >= 0 or not plan.task_known]
            questions = [(each, index if is_told else None) for is_told in told.values() for each in asked]
            images = getattr(task, split) if self._tests or split != "test" else no_rows()
            answers = self.guess(questions, images)
            rows.append(np.tile(images, len(asked)))
            for position, name in enumerate(told):
                guesses[name].append(join(answers[position * len(asked) : (position + 1) * len(asked)]))
            for each, answer in zip(asked, answers, strict=False):
                if each.client is not None:
                    by_client.setdefault(str(each.client), {})[str(index)] = self.accuracy(images, answer)
        scores = {name: self._score(rows, guessed) for name, guessed in guesses.items()}
        return scores | {split: scores[split] | {"by_client": by_client}} if by_client else scores

    def guess(self, questions: list[tuple[TrainedModel, int | None]], rows: np.ndarray) -> list[np.ndarray]:
        """The real class that each image is given, by each respondent when it is told that task."""
        timeline, guesses = self._data.timeline, [list[np.ndarray]() for _ in questions]
        pixels = any(tracing.in_predictor(self._frozen, each.predictor, task) for each, task in questions)
        for hidden, query, count in self._batches(rows, pixels):
            for (respondent, task), so_far in zip(questions, guesses, strict=True):
                logits = self._execution.devices.fetch(respondent.logits(self._frozen, hidden, query, task))[:count]
                if not np.isfinite(logits).all():
                    told = "without a task" if task is None else f"of task {task}"
                    raise C2PromptError(f"A test logit {told} is not finite after round {respondent.round}.")
                best = respondent.columns(logits, timeline, task).argmax(1)
                so_far.append(best if task is None else timeline.task_classes[task, best])
        return [join(parts) for parts in guesses]

    def _placed(self, respondents: list[TrainedModel]) -> list[TrainedModel]:
        return [each._replace(predictor=self._execution.devices.put(each.predictor)) for each in respondents]

    def release(self) -> None:
        """Gives up the memory of the kept first-block inputs, for good."""
        self._hidden, self._hidden_bytes = {}, 0

    def accuracy(self, rows: np.ndarray, guesses: np.ndarray) -> float | None:
        return _percent(guesses == self._data.catalogue.labels[rows])

    def _batches(self, rows: np.ndarray, pixels: bool) -> Iterator[tuple[Array | None, Array, int]]:
        """Each batch's first-block inputs, if `pixels` are needed, its queries, and its number of real images."""
        size, devices = self._execution.test_batch, self._execution.devices
        batches = np.pad(rows, (0, -len(rows) % size), constant_values=-1).reshape(-1, size)
        if (queries := self._queries.get(rows.tobytes())) is None:
            queries = self._features.get(held_here(batches, devices.sharding(None, ("clients", "batch"))))[:, :, 0]
            if self._keeps_queries:
                self._queries[rows.tobytes()] = queries
        for batch, query in zip(batches, queries, strict=True):
            hidden = self._encode(batch) if pixels else None
            yield hidden, devices.put(query, devices.batch_sharding()), int((batch >= 0).sum())

    def _encode(self, batch: np.ndarray) -> Array:
        if (hidden := self._hidden.get(batch.tobytes())) is None:
            devices, centre = self._execution.devices, self._data.centre
            read = partial(self._data.store.load, form=centre, shape=(centre.size, centre.size))
            images = devices.load(batch, (centre.size, centre.size, 3), read, devices.batch_sharding())
            hidden = forward.encode(self._frozen, images)
            if hidden.nbytes <= self._hidden_bytes:
                self._hidden[batch.tobytes()] = hidden
                self._hidden_bytes -= hidden.nbytes
        return hidden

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
