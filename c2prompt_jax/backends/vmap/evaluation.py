"""Runs trained models over the test and validation images of every started task."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.special import logsumexp

from c2prompt_jax.backends.prepared_data import PreparedData
from c2prompt_jax.backends.vmap import tracing
from c2prompt_jax.backends.vmap.features import FrozenFeatures
from c2prompt_jax.backends.vmap.mesh import held_here
from c2prompt_jax.backends.vmap.planner import Execution
from c2prompt_jax.base.arrays import Array
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.inference import forward, novelty
from c2prompt_jax.inference.forward import Frozen
from c2prompt_jax.inference.scores import Evaluation, Predictions, Score, percent, second_guess, split_scores
from c2prompt_jax.inference.trained import TrainedModel
from c2prompt_jax.methods.predictor import PixelPredictor, Predictor
from c2prompt_jax.methods.requests import Evaluate
from c2prompt_jax.scenarios.plan import join, no_rows

Reader = Callable[[np.ndarray], Array | None]
TaskFreeAnswers = dict[int | None, dict[int, int]]  # The class given to each image's row, by the model's client.


class Evaluator:
    """Test images are streamed. Their queries and first-block inputs never change, and are kept while they fit."""

    def __init__(
        self, frozen: Frozen, execution: Execution, data: PreparedData, features: FrozenFeatures, tests: bool = True
    ) -> None:
        """Unless it `tests`, no test or held-out image is classified, and the test scores are None."""
        self._frozen, self._execution, self._data, self._tests = frozen, execution, data, tests
        self._features = features
        self._queries: dict[tuple[bytes, int], np.ndarray] = {}
        self._hidden: dict[bytes, Array] = {}
        shape = frozen.backbone.architecture
        query_bytes = sum(len(rows) + execution.query_test_batch for rows in data.plan.tested) * shape.width * 4
        self._keeps_queries = query_bytes <= execution.test_bytes
        self._hidden_bytes = execution.test_bytes - query_bytes if frozen.first_block else 0

    @property
    def splits(self) -> list[str]:
        return ["test", "validation"] if any(len(task.validation) for task in self._data.plan.tasks) else ["test"]

    def evaluate(self, request: Evaluate, report: Callable[[float], None]) -> Evaluation:
        plan, labels, phase = self._data.plan, self._data.catalogue.labels, request.now.phase
        models, splits = list(map(self.placed, request.models)), [request.split] if request.split else self.splits
        started = [index for index, task in enumerate(plan.tasks) if task.first_phase <= phase]
        scores: dict[str, Score] = {}
        everything: list[Predictions] = []
        for position, split in enumerate(splits):
            guesses, answered = [], TaskFreeAnswers()
            for task in started:
                report((position + task / len(started)) / len(splits))
                guesses += self.task_guesses(models, split, task, request.task_free, answered)
            personal = list(self.personal_guesses(request, split))
            scores |= split_scores(guesses, personal, plan, labels, phase)
            everything += guesses + personal
            if request.detects and (self._tests or split != "test"):
                scores[split]["novelty"] = novelty.detection(models, self._novelty, plan, labels, split)
        if request.known_share is not None and "validation" in scores:
            everyones = [*models, *(_personal_model(request, client) for client in request.personal or ())]
            scores["validation"]["unknown_thresholds"] = self.thresholds(everyones, request.known_share)
        if (
            self._tests
            and not request.split
            and (attacked := [task for task in started if len(plan.tasks[task].stamped)])
        ):
            scores["test"]["attack_success"] = self._attack_success(models, attacked)
        if self._tests and len(unseen := plan.held_out) and not request.split:
            given = self.guess([(model, None) for model in models], unseen)
            scores["held_out"] = {
                "name": plan.held_out_name,
                "accuracy": self.accuracy(np.tile(unseen, len(given)), join(given)),
            }
            everything += [
                Predictions("held_out", None, model.client, unseen, each, None)
                for model, each in zip(models, given, strict=True)
            ]
        return Evaluation(scores, everything)

    def task_guesses(
        self, models: list[TrainedModel], split: str, task: int, task_free: bool, answered: TaskFreeAnswers
    ) -> list[Predictions]:
        """Of models that are `placed`. `answered` gathers what need not be asked again for a later task."""
        plan = self._data.plan
        if not (asked := [model for model in models if model.answers_for(task, plan.task_known)]):
            return []
        match second_guess(plan, task_free):
            case "task_free":
                return self._guess_with_and_without_task(asked, split, task, answered)
            case "within_task":
                return self._guess_among_all_and_within_task(asked, split, task)
        return self._guess_task(asked, split, task)

    def guess(
        self, questions: list[tuple[TrainedModel, int | None]], rows: np.ndarray, without_task: int | None = None
    ) -> list[np.ndarray]:
        """The real class that each image is given, by each model when it is told that task.

        With `without_task`, a model that is told no task stops after the batch that holds so many images.
        """
        guesses = [list[np.ndarray]() for _ in questions]
        for question, logits in self._logits(questions, rows, without_task):
            task, best = questions[question][1], logits.argmax(1)
            guesses[question].append(best if task is None else self._data.timeline.task_classes[task, best])
        return [join(parts) for parts in guesses]

    def task_logits(self, model: TrainedModel, task: int, rows: np.ndarray) -> np.ndarray:
        """[image, the task's classes], with the task given only where the scenario gives it."""
        plan, classes = self._data.plan, list(self._data.plan.tasks[task].classes)
        batches = self._logits([(self.placed(model), task if plan.task_known else None)], rows)
        parts = [logits if plan.task_known else logits[:, classes] for _, logits in batches]
        return np.concatenate([np.zeros((0, len(classes))), *parts])

    def thresholds(self, models: list[TrainedModel], known_share: float) -> dict[str, float]:
        placed, data = list(map(self.placed, models)), self._data
        return novelty.thresholds(placed, self._novelty, data.plan, data.catalogue.labels, known_share)

    def release(self) -> None:
        """Gives up the memory of the kept first-block inputs, for good."""
        self._hidden, self._hidden_bytes = {}, 0

    def accuracy(self, rows: np.ndarray, guesses: np.ndarray) -> float | None:
        return percent(guesses == self._data.catalogue.labels[rows])

    def _logits(
        self, questions: list[tuple[TrainedModel, int | None]], rows: np.ndarray, without_task: int | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Batch by batch, each question's position and its `TrainedModel.columns`."""
        reads = (
            tracing.predictor_reads_pixels(self._frozen.backbone, model.predictor, task) for model, task in questions
        )
        read, size = self._reader(questions[0][0].predictor, partial(any, reads))
        for index, (batch, query) in enumerate(self._batches(rows, size)):
            inputs, count = read(batch), int((batch >= 0).sum())
            for question, (model, task) in enumerate(questions):
                if task is None and without_task is not None and index * size >= without_task:
                    continue
                logits = self._execution.devices.fetch(model.logits(self._frozen, inputs, query, task))[:count]
                if not np.isfinite(logits).all():
                    told = "without a task" if task is None else f"of task {task}"
                    raise C2PromptError(f"A test logit {told} is not finite after round {model.round}.")
                yield question, model.columns(logits, self._data.timeline, task)

    def _reader(self, predictor: Predictor, reads_tokens: Callable[[], bool]) -> tuple[Reader, int]:
        """What gives a batch's inputs besides its queries, and the size of a batch."""
        if isinstance(predictor, PixelPredictor):
            return self._pixels, self._execution.test_batch
        return (
            (self._encode, self._execution.test_batch)
            if reads_tokens()
            else (_nothing, self._execution.query_test_batch)
        )

    def _novelty(self, model: TrainedModel, rows: np.ndarray) -> np.ndarray:
        """As `Model.novelty` gives it. The energy is taken from the logits, whose program is already compiled."""
        frozen, predictor = self._frozen, model.predictor
        if type(predictor).unknown_score is Predictor.unknown_score:
            return np.concatenate([-logsumexp(logits, 1) for _, logits in self._logits([(model, None)], rows)])
        read, size = self._reader(predictor, partial(tracing.unknown_score_reads_pixels, frozen.backbone, predictor))
        seen = model.timeline.seen_classes(model.phase)
        scores = [
            forward.unknown_score(frozen, predictor, seen, read(batch), query)
            for batch, query in self._batches(rows, size)
        ]
        return np.concatenate(self._execution.devices.fetch(scores))[: len(rows)]

    def _attack_success(self, models: list[TrainedModel], tasks: list[int]) -> float | None:
        """The percentage of stamped test images that get the attackers' class."""
        plan, rows, given = self._data.plan, [], []
        for task in tasks:
            asked = [model for model in models if model.answers_for(task, plan.task_known)]
            given += self.guess(
                [(model, task if plan.task_known else None) for model in asked], plan.tasks[task].stamped
            )
            rows += [plan.tasks[task].stamped] * len(asked)
        return self.accuracy(join(rows), join(given))

    def _rows(self, split: str, task: int) -> np.ndarray:
        return getattr(self._data.plan.tasks[task], split) if self._tests or split != "test" else no_rows()

    def _guess_task(self, models: list[TrainedModel], split: str, task: int) -> list[Predictions]:
        rows, told = self._rows(split, task), task if self._data.plan.task_known else None
        given = self.guess([(model, told) for model in models], rows)
        return [
            Predictions(split, task, model.client, rows, each, None) for model, each in zip(models, given, strict=True)
        ]

    def _guess_with_and_without_task(
        self, models: list[TrainedModel], split: str, task: int, answered: TaskFreeAnswers
    ) -> list[Predictions]:
        """Tasks that share a class share its images. Without the task, those that were `answered` are not run again."""
        rows, earlier = self._rows(split, task), [answered.setdefault(model.client, {}) for model in models]
        is_new = np.array([any(row not in answers for answers in earlier) for row in rows.tolist()], bool)
        new_first = np.argsort(~is_new, kind="stable")
        questions = [(model, told) for told in (task, None) for model in models]
        given = self.guess(questions, rows[new_first], without_task=int(is_new.sum()))
        predictions = []
        for model, answers, told, untold in zip(models, earlier, given, given[len(models) :], strict=False):
            answers.update(zip(rows[is_new].tolist(), untold.tolist(), strict=False))
            task_free = np.array([answers[row] for row in rows.tolist()], told.dtype)
            predictions.append(Predictions(split, task, model.client, rows, told[np.argsort(new_first)], task_free))
        return predictions

    def _guess_among_all_and_within_task(self, models: list[TrainedModel], split: str, task: int) -> list[Predictions]:
        """Both guesses come from one pass, in which the models are not told the task."""
        rows, classes = self._rows(split, task), np.array(self._data.plan.tasks[task].classes)
        among_all, within = ([list[np.ndarray]() for _ in models] for _ in range(2))
        for index, logits in self._logits([(model, None) for model in models], rows):
            among_all[index].append(logits.argmax(1))
            within[index].append(classes[logits[:, classes].argmax(1)])
        return [
            Predictions(split, task, model.client, rows, join(free), None, join(limited))
            for model, free, limited in zip(models, among_all, within, strict=True)
        ]

    def personal_guesses(self, request: Evaluate, split: str) -> Iterator[Predictions]:
        """Each client's own model, on the tasks that it has trained."""
        for task, client, _, first_phase, _ in self._data.plan.labelled_holdings if request.personal else ():
            if first_phase <= request.now.phase:
                yield from self._guess_task([self.placed(_personal_model(request, client))], split, task)

    def placed(self, model: TrainedModel) -> TrainedModel:
        return model._replace(predictor=self._execution.devices.put(model.predictor))

    def _batches(self, rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, Array]]:
        """Each batch's rows, padded with -1, and its queries."""
        devices = self._execution.devices
        batches = np.pad(rows, (0, -len(rows) % size), constant_values=-1).reshape(-1, size)
        if (queries := self._queries.get(key := (rows.tobytes(), size))) is None:
            queries = self._features.get(held_here(batches, devices.sharding(None, ("clients", "batch"))))[:, :, 0]
            if self._keeps_queries:
                self._queries[key] = queries
        for batch, query in zip(batches, queries, strict=True):
            yield batch, devices.put(query, devices.batch_sharding())

    def _images(self, batch: np.ndarray) -> Array:
        devices, centre = self._execution.devices, self._data.centre
        read = partial(self._data.store.load, form=centre, shape=(centre.size, centre.size))
        return devices.load(batch, (centre.size, centre.size, 3), read, devices.batch_sharding())

    def _pixels(self, batch: np.ndarray) -> Array:
        return forward.pixels_of(self._images(batch))

    def _encode(self, batch: np.ndarray) -> Array:
        if (hidden := self._hidden.get(batch.tobytes())) is None:
            hidden = forward.encode(self._frozen, self._images(batch))
            if hidden.nbytes <= self._hidden_bytes:
                self._hidden[batch.tobytes()] = hidden
                self._hidden_bytes -= hidden.nbytes
        return hidden


def _personal_model(request: Evaluate, client: int) -> TrainedModel:
    model: TrainedModel = request.models[0]._replace(predictor=request.personal[client], client=client)
    return model


def _nothing(batch: np.ndarray) -> None:
    return None
