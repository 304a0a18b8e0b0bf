"""Which of a client's images each step sees, and how each is cropped and flipped."""

import math
from typing import NamedTuple

import numpy as np

from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.base.settings import TrainSettings
from c2prompt_jax.data.views import draw_boxes

Position = tuple[int, str, int, int]  # The seed, purpose, round and client that a draw depends on.


class Schedule(NamedTuple):
    positions: np.ndarray  # [step, B] among the client's images, or -1 for padding
    flips: np.ndarray  # [step, B]
    boxes: np.ndarray  # [step, B, 4] as shares of the image's height and width


def draw_schedule(
    key: Position, shapes: np.ndarray, train: TrainSettings, batch_size: int, epochs: int, steps: int | None = None
) -> Schedule:
    """Shuffles images of heights and widths `shapes` for each epoch, keeping its last, partial batch.

    With `steps`, there are as many epochs as those need.
    """
    count, batches = len(shapes), math.ceil(len(shapes) / batch_size)
    epochs = epochs if steps is None else math.ceil(steps / batches)
    positions = np.full((epochs, batches * batch_size), -1)
    flips, boxes = np.zeros(positions.shape, bool), np.ones((*positions.shape, 4))
    random = random_for(*key)
    for epoch in range(epochs):
        order = positions[epoch, :count] = random.permutation(count)
        flips[epoch, :count], boxes[epoch, :count] = _draw_views(random, shapes[order], train)
    return Schedule(*(array.reshape(-1, batch_size, *array.shape[2:])[:steps] for array in (positions, flips, boxes)))


def other_view(schedule: Schedule, key: Position, view: int, shapes: np.ndarray, train: TrainSettings) -> Schedule:
    """The same images at the same steps, cropped and flipped independently."""
    real, flips, boxes = schedule.positions >= 0, schedule.flips.copy(), schedule.boxes.copy()
    flips[real], boxes[real] = _draw_views(random_for(*key, view), shapes[schedule.positions[real]], train)
    return Schedule(schedule.positions, flips, boxes)


def without_augmentation(schedule: Schedule, shapes: np.ndarray) -> Schedule:
    """No image is flipped, and its crop is the largest central square."""
    sides = shapes.min(1, keepdims=True) / shapes
    central = np.hstack([(1 - sides) / 2, sides])
    return Schedule(schedule.positions, np.zeros_like(schedule.flips), central[schedule.positions])


def window(schedules: list[Schedule | None], start: int, steps: int, width: int) -> tuple[Schedule, np.ndarray]:
    """So many steps of several schedules, padded to [schedule, step, width], and the mask of what is not padding.

    Padding repeats a schedule's first example, so it changes no minimum or maximum, and is never another client's.
    """
    shape = (len(schedules), steps, width)
    padded, mask = Schedule(np.full(shape, -1), np.zeros(shape, bool), np.ones((*shape, 4))), np.zeros(shape, bool)
    for lane, schedule in enumerate(schedules):
        if schedule is not None:
            real = schedule.positions[start : start + steps] >= 0
            mask[lane, : len(real), : real.shape[1]] = real
            for column, drawn in zip(padded, schedule, strict=True):
                column[lane] = drawn[0, 0]
                column[lane][mask[lane]] = drawn[start : start + steps][real]
    return padded, mask


def _draw_views(random: np.random.RandomState, shapes: np.ndarray, train: TrainSettings) -> tuple[np.ndarray, ...]:
    flips = random.uniform(size=len(shapes)) < 0.5
    if train.augment != "crop":
        return flips, np.ones((len(shapes), 4))
    return flips, draw_boxes(random, shapes, train.crop_area, train.crop_aspect) / np.tile(shapes, 2)
