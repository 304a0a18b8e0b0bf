"""Prints the likeliest classes of images, with their probabilities."""

import csv
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import c2prompt_jax as c2
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.text import printable, spreadsheet_text
from c2prompt_jax.cli.flags import Parser, add_model_flags, refuse_several_runs, run_code_of

_UNKNOWN = "unknown"
_PAGE = 16  # Images held at once.

Prediction = tuple[str, list[tuple[str, float | None]]]  # An unknown image has one class, and no probability.


def main(arguments: list[str]) -> None:
    parser = Parser("c2prompt predict", __doc__)
    parser.add_argument("model", metavar="RUN_OR_EXPORT")
    parser.add_argument("paths", nargs="+", metavar="FILE_OR_FOLDER")
    parser.add_argument("--task", type=int, help="choose only among this task's classes, as numbered in results.json")
    parser.add_argument("--top", type=int, default=3, help="classes for each image (default: 3)")
    parser.add_argument("--format", type=str.lower, choices=_WRITERS, default="text")
    parser.add_argument(
        "--client", type=int, help="whose model, under federation.mode=alone or a method that personalises"
    )
    parser.add_argument(
        "--unknown", action="store_true", help='answer "unknown" for an image unlike the validation images of any class'
    )
    add_model_flags(parser)
    refuse_several_runs(arguments)
    flags = parser.parse_intermixed_args(arguments)
    if flags.top < 1:
        parser.error(f"--top must be at least 1, but is {flags.top}")

    from c2prompt_jax.data.loose import find_images

    files, failures = find_images(flags.paths), list[str]()
    run_code_of(flags.config)
    model = c2.load(flags.model, backbone=flags.backbone, client=flags.client)
    model.logits([], flags.task)  # Refuses a wrong task before anything is printed.
    if flags.unknown:
        model.is_unknown([])  # Likewise refuses a model without a threshold.
    _WRITERS[flags.format](_predictions(model, files, flags.task, flags.top, flags.unknown, failures))
    if failures:
        raise C2PromptError("\n  ".join([f"{len(failures)} of {len(files)} images were skipped:", *failures]))


def _predictions(
    model: Any, files: Mapping[str, Callable[[], bytes]], task: int | None, top: int, unknown: bool, failures: list[str]
) -> Iterator[Prediction]:
    from scipy.special import softmax

    from c2prompt_jax.data.loose import read_image

    names = model.class_names if task is None else [model.class_names[label] for label in model.task_classes[task]]
    listed = list(files)
    for start in range(0, len(listed), _PAGE):
        images = {}
        for name in listed[start : start + _PAGE]:
            try:
                image = read_image(name, files[name])
                model.views([image])  # Refuses pixels that this model has no range for.
                images[name] = image
            except C2PromptError as error:
                failures.append(str(error) if name in str(error) else f"Cannot read {name}: {error}.")
        page = list(images.values())
        are_unknown = model.is_unknown(page) if unknown else [False] * len(page)
        for name, logits, is_unknown in zip(images, model.logits(page, task), are_unknown, strict=True):
            if is_unknown:
                yield name, [(_UNKNOWN, None)]
                continue
            best, probabilities = np.argsort(-logits, kind="stable")[:top], softmax(logits)
            yield (
                name,
                [
                    (names[column], round(float(probabilities[column]), 6))
                    for column in best
                    if logits[column] > -np.inf
                ],
            )


def _write_text(predictions: Iterator[Prediction]) -> None:
    for name, classes in predictions:
        answers = (label if probability is None else f"{label} {probability:.1%}" for label, probability in classes)
        print(printable(f"{name}: {', '.join(answers)}"))


def _write_csv(predictions: Iterator[Prediction]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "rank", "class", "probability"])
    for name, classes in predictions:
        for rank, (label, probability) in enumerate(classes, 1):
            writer.writerow([spreadsheet_text(name), rank, spreadsheet_text(label), probability])


def _write_json(predictions: Iterator[Prediction]) -> None:
    listed = [
        {"path": name, "classes": [{"name": label, "probability": probability} for label, probability in classes]}
        for name, classes in predictions
    ]
    print(json.dumps(listed, indent=1))


_WRITERS = {"text": _write_text, "csv": _write_csv, "json": _write_json}
