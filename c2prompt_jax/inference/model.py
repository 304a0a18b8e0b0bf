"""A trained model, for images of the user's."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax.base.arrays import Array
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.data.decoding import Centre, PixelRange, to_rgb
from c2prompt_jax.data.own.arrays import as_image_list
from c2prompt_jax.inference import forward
from c2prompt_jax.inference.forward import Frozen
from c2prompt_jax.inference.novelty import threshold_key
from c2prompt_jax.inference.trained import TrainedModel
from c2prompt_jax.methods.predictor import PixelPredictor
from c2prompt_jax.scenarios.timeline import Timeline

_BATCH = 16


class Inputs(NamedTuple):
    """How a model's images were prepared."""

    centre: Centre
    pixel_range: PixelRange
    colour: bool  # Whether it is known to have been trained on images in colour.


class Model:
    """The server's model after a run's latest round. `load` makes one.

    Attributes:
        class_names: The real classes.
        task_classes: For each task, the real class of each of its logits.
    """

    def __init__(
        self,
        frozen: Frozen,
        models: list[TrainedModel],
        timeline: Timeline,
        inputs: Inputs,
        client: int | None,
        thresholds: Callable[[TrainedModel], dict[str, float]] = lambda model: {},
    ) -> None:
        by_client = {model.client: model for model in models}
        if client not in by_client:
            raise C2PromptError(
                "This run has one model, so leave `client` out."
                if None in by_client
                else f"Every client of this run has its own model. Give `client`, one of: {some(by_client, 20)}."
            )
        self.class_names = list(timeline.class_names)
        self.task_classes = [list(task.classes) for task in timeline.tasks]
        self._frozen, self._model, self._timeline, self._inputs = frozen, by_client[client], timeline, inputs
        self._thresholds = thresholds

    def logits(self, images: Any, task: int | None = None) -> np.ndarray:
        """Eq. 13, for uint8 RGB images [N, H, W, 3] of any size, or a list of images in several sizes.

        With `task`, as numbered in `results.json`, gives [N, its classes]. Without, gives [N, real classes].
        A class that has had no training image gets -inf.
        """
        started = np.flatnonzero(self._model.own_tasks >= 0).tolist()
        if task is not None and not (isinstance(task, Integral) and task in started):
            choices = f"0 to {started[-1]}" if len(started) > started[-1] else some(started, 20)
            raise C2PromptError(f"task must be None or one of the started tasks, {choices}, but is {task!r}.")
        task = None if task is None else int(task)
        logits = self._in_batches(images, partial(self._model.logits, self._frozen, task=task))
        return self._model.columns(logits, self._timeline, task)

    def predict(self, images: Any, task: int | None = None) -> np.ndarray:
        """The column of each image's largest logit, [N].

        Without a task that is a real class. With one, `task_classes[task]` gives the real class of each column.
        """
        return np.asarray(self.logits(images, task).argmax(1))

    def novelty(self, images: Any) -> np.ndarray:
        """A score [N] that is higher for an image that is less like any class seen so far.

        It is the Mahalanobis distance under that `evaluation.novelty`, or else the method's own score, if it has one,
        or else the energy of the logits: minus their log-sum-exp.
        """
        seen = self._model.timeline.seen_classes(self._model.phase)
        return self._in_batches(images, partial(forward.unknown_score, self._frozen, self._model.predictor, seen))

    @cached_property
    def unknown_threshold(self) -> float | None:
        """The `novelty` that `evaluation.known_share` of the validation images do not exceed, if there were any."""
        return self._thresholds(self._model).get(threshold_key(self._model.client))

    def is_unknown(self, images: Any) -> np.ndarray:
        """Whether each image's `novelty` is past `unknown_threshold`, [N]."""
        if self.unknown_threshold is None:
            raise C2PromptError(
                "This model has no threshold for unknown images. It is set on validation images, when a run "
                "finishes. Train with data.validation_share=0.2 and evaluation.novelty=mahalanobis."
            )
        return np.asarray(self.novelty(images) > self.unknown_threshold)

    def views(self, images: Any) -> np.ndarray:
        """The images as the model sees them, resized and cropped: uint8 [N, size, size, 3]."""
        centre, pixel_range, _ = self._inputs
        views = [centre(to_rgb(image, pixel_range)) for image in self._listed(images)]
        return np.array(views, np.uint8).reshape(-1, centre.size, centre.size, 3)

    def attention(self, images: Any) -> np.ndarray:
        """Attention between the prompts and the patches of each view, [N, rows, columns], without the task.

        It is the mean over heads and prompted blocks: of what prompt tokens pay to a patch, or a patch to a prefix.
        """
        return self._in_batches(images, partial(forward.attention, self._frozen, self._model.predictor))

    def _listed(self, images: Any) -> list[Any]:
        listed = as_image_list(images, "images")
        shape = tuple(getattr(images, "shape", ()))
        if len(shape) == 3 and shape[2] in (1, 4):
            raise C2PromptError(f"images has the shape {shape}, which is that of one image. Give it as image[None].")
        if len(shape) == 3 and shape[0] == 3:
            doubt = (
                f"images has the shape {shape}, which may be one image with its channels first, or three grey ones. "
                "Give one image as image.transpose(1, 2, 0)[None], and three grey ones as images[..., None]."
            )
            if self._inputs.colour:
                raise C2PromptError(doubt)
            warnings.warn(f"{doubt} They are taken as three.", stacklevel=4)
        return listed

    def _in_batches(self, images: Any, function: Callable[[Array, Array], Array]) -> np.ndarray:
        listed, parts = self._listed(images), []
        for start in range(0, max(1, len(listed)), _BATCH):
            views = self.views(listed[start : start + _BATCH])
            padded = np.pad(views, [(0, _BATCH - len(views)), *[(0, 0)] * 3])
            hidden = forward.encode(self._frozen, padded)
            inputs = forward.pixels_of(padded) if isinstance(self._model.predictor, PixelPredictor) else hidden
            parts.append(np.asarray(function(inputs, forward.query_of(self._frozen, hidden)))[: len(views)])
        return np.concatenate(parts)
