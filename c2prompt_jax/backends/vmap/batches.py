"""Which of a client's images each step sees, and how each is cropped and flipped."""

import math
from typing import NamedTuple

import numpy as np

from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.base.settings import TrainSettings
from c2prompt_jax.data.views import draw_boxes


class Schedule(NamedTuple):
    positions: np.ndarray  # [step, B] among the client's images, or -1 for padding
    flips: np.ndarray  # [step, B]
    boxes: np.ndarray  # [step, B, 4] as shares of the image's height and width


def draw_schedule(
    key: tuple[int, str, int, int],
    shapes: np.ndarray,
    train: TrainSettings,
    batch_size: int,
    epochs: int,
    steps: int | None = None,
) -> Schedule:
    """Shuffles images of heights and widths `shapes` for each epoch, keeping its last, partial batch.

    `key` is (seed, purpose, round, client). With `steps`, there are as many epochs as those need.
    """
    count, batches = len(shapes), math.ceil(len(shapes) / batch_size)
    epochs = epochs if steps is None else math.ceil(steps / batches)
    positions = np.full((epochs, batches * batch_size), -1)
    flips, boxes = np.zeros(positions.shape, bool), np.ones((*positions.shape, 4))
    random = random_for(*key)
    for epoch in range(epochs):
        order = positions[epoch, :count] = random.permutation(count)
        flips[epoch, :count] = random.uniform(size=count) < 0.5
        if train.augment == "crop":
            drawn = draw_boxes(random, shapes[order], train.crop_area, train.crop_aspect)
            boxes[epoch, :count] = drawn / np.tile(shapes[order], 2)
    return Schedule(*(array.reshape(-1, batch_size, *array.shape[2:])[:steps] for array in (positions, flips, boxes)))
