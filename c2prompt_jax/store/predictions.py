"""`predictions.csv`: every image that a run used, where it went, and what the last phase's model made of it."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from c2prompt_jax.backends.prepared_data import PreparedData
from c2prompt_jax.base.storage import atomically
from c2prompt_jax.base.text import readable, spreadsheet_text
from c2prompt_jax.inference.scores import Predictions

FORMAT = 1
_COLUMNS = ("image", "split", "task", "client", "label", "prediction", "prediction_task_free", "format")


def write_predictions(file: Path, data: PreparedData, guesses: list[Predictions]) -> None:
    with atomically(file) as partial, partial.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(_COLUMNS)
        writer.writerows(_lines(data, guesses))


def read_answers(file: Path, class_names: list[str], split: str) -> list[tuple[int, int]]:
    """The label of each of a split's images and the class that it was given, without the task if that was tested.

    There are none if the run has no such file. A line that has been damaged is left out.
    """
    if not file.exists():
        return []
    label_of = {spreadsheet_text(readable(name)): label for label, name in enumerate(class_names)}
    with file.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
        lines = [line for line in csv.DictReader(stream) if line.get("split") == split]
    lines = [line for line in lines if not line.get("client")] or lines  # The server's model, if it has one.
    named = [(line.get("label"), line.get("prediction_task_free") or line.get("prediction")) for line in lines]
    return [(label_of[true], label_of[given]) for true, given in named if true in label_of and given in label_of]


def _lines(data: PreparedData, guesses: list[Predictions]) -> Iterator[tuple[object, ...]]:
    images, labels = data.store.names, data.catalogue.labels
    classes = np.array([spreadsheet_text(readable(name)) for name in data.catalogue.class_names], object)
    trained = [("train", task, client, rows, None, None) for task, client, rows, *_ in data.plan.labelled_holdings]
    scored = [(each.split, each.task, each.client, each.rows, each.classes, each.task_free) for each in guesses]
    for split, task, client, rows, *given in [*trained, *scored]:
        named = ([None] * len(rows) if each is None else classes[each] for each in (labels[rows], *given))
        for row, *names in zip(rows.tolist(), *named, strict=True):
            yield spreadsheet_text(readable(images[row])), split, task, client, *names, FORMAT
    for client, rows in data.plan.unlabelled_holdings:
        for row in rows.tolist():
            yield spreadsheet_text(readable(images[row])), "unlabelled", None, client, None, None, None, FORMAT
