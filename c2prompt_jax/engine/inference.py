"""From stored test images to logits. Evaluation and a loaded model both go through here."""

import jax
import numpy as np

from c2prompt_jax.arrays import Array
from c2prompt_jax.data.views import view
from c2prompt_jax.engine.steps import Frozen
from c2prompt_jax.engine.timeline import Timeline
from c2prompt_jax.methods.interface import Predictor


@jax.jit
def encode(frozen: Frozen, images: Array) -> Array:
    """uint8 images to the input of the method's first block."""
    return frozen.backbone.encode(view(images, None, None, frozen.backbone.architecture.image_size), frozen.first_block)


@jax.jit
def query_of(frozen: Frozen, hidden: Array) -> Array:
    return frozen.backbone.finish(hidden, frozen.first_block)


@jax.jit
def predict(frozen: Frozen, predictor: Predictor, hidden: Array, query: Array, task: Array | None) -> Array:
    return predictor.predict(frozen.backbone, hidden, query, task)


def mask_unlearned(logits: np.ndarray, timeline: Timeline, phase: int, task: int | None) -> np.ndarray:
    """Drops a head's padding, and gives -inf to classes that have had no training image."""
    if task is None:
        return np.where(timeline.seen_classes(phase), logits, -np.inf)
    return np.where(timeline.class_mask[task], logits, -np.inf)[:, : len(timeline.tasks[task].classes)]
