"""The checks of a method's models: the shapes of their logits, their accuracy, and that each image stands alone."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from c2prompt_jax.backends.memory import personalised
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.inference import forward
from c2prompt_jax.methods import PixelPredictor, Predictor
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.testing.method.findings import differs, located
from c2prompt_jax.testing.method.toy_run import ToyRun


class _Tested(NamedTuple):
    predictor: Predictor
    round: int  # The last that it was trained in.
    client: int | None = None  # If it is a personal one.


def outputs(
    engine: Engine, predictor: Predictor, round_number: int, images: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """All that a run or a loaded model may ask of a predictor, by default about the test images."""
    found = {_title(task): _logits(engine, predictor, task, images) for task in _tasks(engine, round_number)}
    if type(predictor).unknown_score is not Predictor.unknown_score:
        seen = engine.timeline.seen_classes(engine.timeline.round(round_number).phase)
        score = forward.unknown_score(engine.frozen, predictor, seen, *_inputs(engine, predictor, images))
        found["unknown scores"] = np.asarray(score)
    # Beside the huge values that mask a class, any difference would be small.
    return {title: np.where(values < -1e6, -np.inf, values) for title, values in found.items()}


def check_logits(run: ToyRun) -> None:
    engine, timeline = run.engine, run.engine.timeline
    for predictor, number, client in _tested(run):
        if not isinstance(predictor, Predictor) or jax.tree_util.all_leaves([predictor]):
            hook = run.method.predictor if client is None else run.method.personal_predictor
            raise C2PromptError(f"{located(hook)} must return a `Predictor` whose class is marked @methods.pytree.")
        seen = timeline.seen_classes(timeline.round(number).phase)
        for task in _tasks(engine, number):
            logits, in_use = _logits(engine, predictor, task), seen if task is None else timeline.class_mask[task]
            if logits.shape != (wanted := (len(_test_rows(engine)), len(in_use))):
                raise C2PromptError(
                    f"{located(predictor.predict)} gives {_title(task)} of the shape {list(logits.shape)}, and not "
                    f"{list(wanted)}. Give [B, Y] for a task's classes and, without a task, [B, C] for the real ones."
                )
            if not np.isfinite(logits[:, in_use]).all():
                raise C2PromptError(
                    f"{located(predictor.predict)} gives {_title(task)} that are not finite after round {number}. "
                    "Guard any division by a count or a length, which is 0 for a class or task that has not started."
                )


def check_learning(run: ToyRun) -> None:
    """Each phase must end halfway from chance to no errors on its own tasks. Forgetting them later is no fault."""
    timeline, tested = run.engine.timeline, list(_tested(run))
    for number in range(timeline.rounds_per_phase - 1, timeline.rounds, timeline.rounds_per_phase):
        models, now = [model for model in tested if model.round == number], timeline.round(number)
        tasks = np.unique(now.task_ids[now.active]).tolist()
        of_server = np.mean([_accuracy(run.engine, models[0], task) for task in tasks])
        personal = [_accuracy(run.engine, model, int(now.task_ids[model.client])) for model in models[1:]]
        chance = np.mean([1 / len(timeline.tasks[task].classes) for task in tasks])
        if (accuracy := max(of_server, np.mean(personal or 0))) < (needed := (1 + chance) / 2):
            raise C2PromptError(
                f"After phase {now.phase} it tells {accuracy:.0%} of that phase's plain colours apart. A guess gets "
                f"{chance:.0%}, and {needed:.0%} is needed. See that {located(run.method.commit)} stores what was "
                f"trained, and that {located(run.method.predictor)} uses it. If it only learns slowly, "
                "give another train.learning_rate or train.epochs in `fields`."
            )


def check_batch_independence(run: ToyRun) -> None:
    images = _test_images(run.engine)
    kept = np.arange(len(images)) % 5 == 1
    among_others = np.where(kept[:, None, None, None], images, images[-1])
    for predictor, number, _ in _tested(run):
        found = outputs(run.engine, predictor, number, among_others)
        for title, wanted in outputs(run.engine, predictor, number).items():
            if differs(found[title][kept], wanted[kept], tolerance=1e-5):
                function = predictor.unknown_score if title == "unknown scores" else predictor.predict
                raise C2PromptError(
                    f"The {title} that {located(function)} gives an image depend on the other images of its batch. "
                    "Take no mean, vote or softmax over the first axis. Keep such statistics in the state."
                )


def _tested(run: ToyRun) -> Iterator[_Tested]:
    """The models at the end of each phase: the server's, and then those of any active clients that have their own."""
    timeline = run.engine.timeline
    for number in range(timeline.rounds_per_phase - 1, timeline.rounds, timeline.rounds_per_phase):
        yield _Tested(run.predictors[number], number)
        state, now = run.states[number + 1], timeline.round(number)
        if (personal := run.method.personal_predictor(state.method, now)) is not None:
            for client in np.flatnonzero(now.active).tolist():
                yield _Tested(personalised(personal, state.clients, client), number, client)


def _accuracy(engine: Engine, model: _Tested, task: int) -> float:
    """Among the task's classes. A personal model is asked only about those that its client has."""
    timeline, classes = engine.timeline, np.array(engine.timeline.tasks[task].classes)
    counts = (
        timeline.class_mask[task] if model.client is None else timeline.round(model.round).class_counts[model.client]
    )
    logits = _logits(engine, model.predictor, task if timeline.task_known else None)
    logits = logits[:, : len(classes)] if timeline.task_known else logits[:, classes]
    labels = engine.experiment.data.catalogue.labels[_test_rows(engine)]
    asked = np.isin(labels, classes[counts[: len(classes)] > 0])
    return float(np.mean(classes[logits.argmax(1)][asked] == labels[asked]))


def _tasks(engine: Engine, round_number: int) -> list[int | None]:
    started = np.flatnonzero(engine.timeline.round(round_number).started_tasks).tolist()
    always_told = engine.timeline.task_known and not engine.experiment.settings.evaluation.task_free
    return [*started] if always_told else [*started, None]


def _title(task: int | None) -> str:
    return "logits without a task" if task is None else f"logits for task {task}"


def _logits(engine: Engine, predictor: Predictor, task: int | None, images: np.ndarray | None = None) -> np.ndarray:
    return np.asarray(forward.predict(engine.frozen, predictor, *_inputs(engine, predictor, images), task))


def _inputs(engine: Engine, predictor: Predictor, images: np.ndarray | None) -> tuple[jax.Array, jax.Array]:
    images = _test_images(engine) if images is None else images
    hidden = forward.encode(engine.frozen, images)
    inputs = forward.pixels_of(images) if isinstance(predictor, PixelPredictor) else hidden
    return inputs, forward.query_of(engine.frozen, hidden)


def _test_rows(engine: Engine) -> np.ndarray:
    return engine.experiment.data.catalogue.rows(Split.TEST)


def _test_images(engine: Engine) -> np.ndarray:
    data = engine.experiment.data
    return data.store.load(_test_rows(engine), data.centre, (data.centre.size, data.centre.size))
