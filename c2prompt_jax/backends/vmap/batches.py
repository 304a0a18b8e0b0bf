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
    view_ids: np.ndarray  # [step, B] among an image's finite views. That of a fixed crop stands for its flip and box.

    @classmethod
    def plain(cls, positions: np.ndarray, view_id: int = 0) -> "Schedule":
        """The same view of whole images, of which view 1 is the mirrored one."""
        shape = positions.shape
        return cls(positions, np.full(shape, view_id == 1), np.ones((*shape, 4)), np.full(shape, view_id, np.int32))


class FixedCrops(NamedTuple):
    flips: np.ndarray  # [image, crop]
    boxes: np.ndarray  # [image, crop, 4]


def draw_schedule(
    key: Position, shapes: np.ndarray, train: TrainSettings, batch_size: int, epochs: int, steps: int | None = None
) -> Schedule:
    """Shuffles images of heights and widths `shapes` for each epoch, keeping its last, partial batch.

    With `steps`, there are as many epochs as those need.
    """
    count, batches = len(shapes), math.ceil(len(shapes) / batch_size)
    epochs = epochs if steps is None else math.ceil(steps / batches)
    schedule, random = Schedule.plain(np.full((epochs, batches * batch_size), -1)), random_for(*key)
    for epoch in range(epochs):
        order = random.permutation(count)
        for column, drawn in zip(schedule, (order, *_draw_views(random, shapes[order], train)), strict=True):
            column[epoch, :count] = drawn
    return Schedule(*(array.reshape(-1, batch_size, *array.shape[2:])[:steps] for array in schedule))


def draw_fixed_crops(seed: int, holding: int, shapes: np.ndarray, train: TrainSettings) -> FixedCrops:
    """An image's first crop is its central square, so that a pass without augmentation finds its view among them."""
    random = random_for(seed, "fixed crops", holding)
    central = np.zeros(len(shapes), bool), _central_squares(shapes)
    others = (_draw_crops(random, shapes, train) for _ in range(train.view_count - 1))
    return FixedCrops(*(np.stack(column, axis=1) for column in zip(central, *others, strict=True)))


def other_view(schedule: Schedule, key: Position, view: int, shapes: np.ndarray, train: TrainSettings) -> Schedule:
    """The same images at the same steps, cropped and flipped independently."""
    other, real = Schedule.plain(schedule.positions), schedule.positions >= 0
    drawn = _draw_views(random_for(*key, view), shapes[schedule.positions[real]], train)
    other.flips[real], other.boxes[real], other.view_ids[real] = drawn
    return other


def without_augmentation(schedule: Schedule, shapes: np.ndarray) -> Schedule:
    """No image is flipped, and its crop is the largest central square."""
    return Schedule.plain(schedule.positions)._replace(boxes=_central_squares(shapes)[schedule.positions])


def window(schedules: list[Schedule | None], start: int, steps: int, width: int) -> tuple[Schedule, np.ndarray]:
    """So many steps of several schedules, padded to [schedule, step, width], and the mask of what is not padding.

    Padding repeats a schedule's first example, so it changes no minimum or maximum, and is never another client's.
    """
    shape = (len(schedules), steps, width)
    padded, mask = Schedule.plain(np.full(shape, -1)), np.zeros(shape, bool)
    for lane, schedule in enumerate(schedules):
        if schedule is not None:
            real = schedule.positions[start : start + steps] >= 0
            mask[lane, : len(real), : real.shape[1]] = real
            for column, drawn in zip(padded, schedule, strict=True):
                column[lane] = drawn[0, 0]
                column[lane][mask[lane]] = drawn[start : start + steps][real]
    return padded, mask


def _draw_views(random: np.random.RandomState, shapes: np.ndarray, train: TrainSettings) -> tuple[np.ndarray, ...]:
    """Flips, boxes and view ids."""
    if not train.view_count:
        return *_draw_crops(random, shapes, train), np.zeros(len(shapes), np.int32)
    draws = random.uniform(size=len(shapes))
    view_ids = train.view_count - 1 - (draws * train.view_count).astype(np.int32)  # Of two, a low draw mirrors.
    return view_ids == 1, np.ones((len(shapes), 4)), view_ids


def _draw_crops(random: np.random.RandomState, shapes: np.ndarray, train: TrainSettings) -> tuple[np.ndarray, ...]:
    flips = random.uniform(size=len(shapes)) < 0.5
    return flips, draw_boxes(random, shapes, train.crop_area, train.crop_aspect) / np.tile(shapes, 2)


def _central_squares(shapes: np.ndarray) -> np.ndarray:
    sides = shapes.min(1, keepdims=True) / shapes
    return np.hstack([(1 - sides) / 2, sides])
