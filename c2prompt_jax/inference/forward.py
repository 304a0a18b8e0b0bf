"""From stored test images to logits. Evaluation and a loaded model both go through here."""

from typing import Any, NamedTuple

import jax
import numpy as np

from c2prompt_jax.backbone.attention_maps import Watched
from c2prompt_jax.backends.vmap.steps import Frozen
from c2prompt_jax.base.arrays import Array
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.data.views import view
from c2prompt_jax.methods.interface import Predictor
from c2prompt_jax.scenarios.timeline import Timeline


@jax.jit
def encode(frozen: Frozen, images: Array) -> Array:
    """uint8 images to the input of the method's first block."""
    return frozen.backbone.encode(view(images, None, None, frozen.backbone.architecture.image_size), frozen.first_block)


@jax.jit
def query_of(frozen: Frozen, hidden: Array) -> Array:
    return frozen.backbone.finish(hidden, frozen.first_block)


@jax.jit
def predict(frozen: Frozen, predictor: Predictor, hidden: Array | None, query: Array, task: Array | None) -> Array:
    """`hidden` may be None for a predictor that reads only the query."""
    if hidden is None:
        shape = frozen.backbone.architecture
        hidden = jax.numpy.zeros((len(query), shape.tokens, shape.width))
    return predictor.predict(frozen.backbone, hidden, query, task)


@jax.jit
def attention(frozen: Frozen, predictor: Predictor, hidden: Array, query: Array) -> Array:
    watched: Any = Watched(frozen.backbone)
    predictor.predict(watched, hidden, query, None)
    if not watched.maps:
        raise C2PromptError("This method has no prompts, so it has no attention to draw.")
    side = frozen.backbone.architecture.image_size // frozen.backbone.architecture.patch
    return jax.numpy.stack(watched.maps).mean(0).reshape(-1, side, side)


class TrainedModel(NamedTuple):
    """A trained model, ready to be asked about the run's tasks."""

    predictor: Predictor
    timeline: Timeline  # Its own, which under a bound is not the run's.
    round: int  # The last that it has played.
    own_tasks: np.ndarray  # [T] its own number for each of the run's tasks, or -1 if it has not trained it
    client: int | None = None

    @property
    def phase(self) -> int:
        return self.round // self.timeline.rounds_per_phase

    def logits(self, frozen: Frozen, hidden: Array | None, query: Array, task: int | None) -> Array:
        """As the predictor gives them. `task` is numbered as in the run."""
        return predict(frozen, self.predictor, hidden, query, None if task is None else int(self.own_tasks[task]))

    def columns(self, logits: np.ndarray, run: Timeline, task: int | None) -> np.ndarray:
        """[B, the task's classes] or [B, real classes], with -inf for a class that has had no training image."""
        seen = self.timeline.seen_classes(self.phase)
        if task is None:
            return np.where(seen, logits, -np.inf)
        own, classes = self.own_tasks[task], run.tasks[task].classes
        rows = [self.timeline.tasks[own].classes.index(label) for label in classes]
        return np.where(self.timeline.class_mask[own, rows] & seen[classes], logits[:, rows], -np.inf)
