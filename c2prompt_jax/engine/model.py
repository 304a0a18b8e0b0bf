"""A trained model, opened from a work directory without the training data."""

import os
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backbone.loading import load_weights
from c2prompt_jax.config import resolve
from c2prompt_jax.data.arrays import as_image_list
from c2prompt_jax.data.decoding import Centre, from_array
from c2prompt_jax.engine import inference
from c2prompt_jax.engine.execution import choose_precision
from c2prompt_jax.engine.experiment import build_method
from c2prompt_jax.engine.steps import Frozen
from c2prompt_jax.engine.timeline import Timeline
from c2prompt_jax.engine.workdir import Workdir
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.messages import audience
from c2prompt_jax.methods.interface import Predictor

_BATCH = 16


class Model:
    """The server's model after a run's latest round. `load` makes one.

    Attributes:
        class_names: The real classes.
        task_classes: For each task, the real class of each of its logits.
    """

    def __init__(self, frozen: Frozen, predictor: Predictor, timeline: Timeline, phase: int, centre: Centre) -> None:
        self.class_names = list(timeline.class_names)
        self.task_classes = [list(task.classes) for task in timeline.tasks]
        self._frozen, self._predictor, self._timeline, self._phase, self._centre = (
            frozen,
            predictor,
            timeline,
            phase,
            centre,
        )

    def logits(self, images: Any, task: int | None = None) -> np.ndarray:
        """Eq. 13, for uint8 RGB images [N, H, W, 3] of any size, or a list of images in several sizes.

        With `task`, as numbered in `results.json`, gives [N, its classes]. Without, gives [N, real classes].
        A class that has had no training image gets -inf.
        """
        started = int((self._timeline.first_phases <= self._phase).sum())
        if task is not None and not (isinstance(task, Integral) and 0 <= task < started):
            raise C2PromptError(f"task must be None or one of the started tasks, 0 to {started - 1}, but is {task!r}.")
        task, listed = None if task is None else int(task), as_image_list(images, "images")
        starts = range(0, max(1, len(listed)), _BATCH)
        logits = np.concatenate([self._logits(listed[start : start + _BATCH], task) for start in starts])
        return inference.mask_unlearned(logits, self._timeline, self._phase, task)

    def predict(self, images: Any, task: int | None = None) -> np.ndarray:
        """The column of each image's largest logit, [N].

        Without a task that is a real class. With one, `task_classes[task]` gives the real class of each column.
        """
        return np.asarray(self.logits(images, task).argmax(1))

    def _logits(self, images: list[np.ndarray], task: int | None) -> np.ndarray:
        padded = np.zeros((_BATCH, self._centre.size, self._centre.size, 3), np.uint8)
        for row, image in enumerate(images):
            padded[row] = self._centre(from_array(image))
        hidden = inference.encode(self._frozen, padded)
        logits = inference.predict(
            self._frozen, self._predictor, hidden, inference.query_of(self._frozen, hidden), task
        )
        return np.asarray(logits)[: len(images)]


def load(
    path: str | os.PathLike[str], *, backbone: str | os.PathLike[str] | None = None, precision: str = "auto"
) -> Model:
    """Opens the latest checkpoint of a work directory, finished or not.

    `backbone` says where the run's backbone is now, if it has moved. Its weights must be the same.
    `precision` is as `runtime.precision`, for the device at hand.
    """
    folder, runtime = Workdir(path), resolve({"runtime": {"precision": precision}}).runtime
    manifest = folder.manifest()
    if manifest is None:
        raise C2PromptError(f"{folder.path} is not a work directory: it has no experiment.json.")
    settings, timeline, stored = (
        resolve(manifest["config"]),
        Timeline.from_dict(manifest["timeline"]),
        manifest["weights"],
    )
    name = os.fspath(backbone or stored["folder"] or settings.backbone.name)
    weights = load_weights(replace(settings.backbone, name=name), None if backbone else stored["revision"])
    if weights.fingerprint != stored["fingerprint"]:
        raise C2PromptError(
            f"The weights of {name} are not those that {folder.path} was trained with. Give those as `backbone`."
        )

    method = build_method(settings, timeline, weights.backbone.architecture)
    with audience():
        checkpoint = folder.checkpoints.restore(jax.eval_shape(method.init))
    if checkpoint is None:
        raise C2PromptError(f"{folder.path} has no checkpoint yet. Run it for at least one round.")
    now = timeline.round(checkpoint.rounds_done - 1)
    prepared = weights.backbone.prepared(choose_precision(runtime, jax.local_devices()[0]), unroll=False, remat=False)
    frozen = jax.device_put(Frozen(prepared, method.first_block))
    centre = Centre.of(settings.data, settings.backbone.image_size)
    return Model(frozen, method.predictor(checkpoint.state, now), timeline, now.phase, centre)
