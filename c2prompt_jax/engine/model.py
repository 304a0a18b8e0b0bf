"""A trained model, opened from a work directory without the training data."""

import os
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backbone.loading import load_weights
from c2prompt_jax.config import resolve, resolve_stored
from c2prompt_jax.data.arrays import as_image_list
from c2prompt_jax.data.decoding import Centre, from_array
from c2prompt_jax.engine import inference
from c2prompt_jax.engine.execution import choose_precision
from c2prompt_jax.engine.fingerprints import describe_method
from c2prompt_jax.engine.inference import Respondent
from c2prompt_jax.engine.members import members_of, respondents_of
from c2prompt_jax.engine.steps import Frozen
from c2prompt_jax.engine.timeline import Timeline
from c2prompt_jax.engine.workdir import Workdir
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.messages import audience, note, some

_BATCH = 16


class Model:
    """The server's model after a run's latest round. `load` makes one.

    Attributes:
        class_names: The real classes.
        task_classes: For each task, the real class of each of its logits.
    """

    def __init__(
        self, frozen: Frozen, respondents: list[Respondent], timeline: Timeline, centre: Centre, client: int | None
    ) -> None:
        by_client = {respondent.client: respondent for respondent in respondents}
        if client not in by_client:
            raise C2PromptError(
                "This run has one model, so leave `client` out."
                if None in by_client
                else f"Every client of this run has its own model. Give `client`, one of: {some(by_client, 20)}."
            )
        self.class_names = list(timeline.class_names)
        self.task_classes = [list(task.classes) for task in timeline.tasks]
        self._frozen, self._respondent, self._timeline, self._centre = frozen, by_client[client], timeline, centre

    def logits(self, images: Any, task: int | None = None) -> np.ndarray:
        """Eq. 13, for uint8 RGB images [N, H, W, 3] of any size, or a list of images in several sizes.

        With `task`, as numbered in `results.json`, gives [N, its classes]. Without, gives [N, real classes].
        A class that has had no training image gets -inf.
        """
        started = np.flatnonzero(self._respondent.own_tasks >= 0).tolist()
        if task is not None and not (isinstance(task, Integral) and task in started):
            choices = f"0 to {started[-1]}" if len(started) > started[-1] else some(started, 20)
            raise C2PromptError(f"task must be None or one of the started tasks, {choices}, but is {task!r}.")
        task, listed = None if task is None else int(task), as_image_list(images, "images")
        starts = range(0, max(1, len(listed)), _BATCH)
        logits = np.concatenate([self._logits(listed[start : start + _BATCH], task) for start in starts])
        return self._respondent.columns(logits, self._timeline, task)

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
        logits = self._respondent.logits(self._frozen, hidden, inference.query_of(self._frozen, hidden), task)
        return np.asarray(logits)[: len(images)]


def load(
    path: str | os.PathLike[str],
    *,
    backbone: str | os.PathLike[str] | None = None,
    precision: str = "auto",
    client: int | None = None,
) -> Model:
    """Opens the latest checkpoint of a work directory, finished or not.

    `backbone` says where the run's backbone is now, if it has moved. Its weights must be the same.
    `precision` is as `runtime.precision`, for the device at hand.
    `client` picks a model of a run with `federation.mode=alone`.
    """
    folder, runtime = Workdir(path), resolve({"runtime": {"precision": precision}}).runtime
    manifest = folder.require_manifest()
    settings, timeline, stored = (
        resolve_stored(manifest["config"]),
        Timeline.from_dict(manifest["timeline"]),
        manifest["weights"],
    )
    name = os.fspath(backbone or stored["folder"] or settings.backbone.name)
    weights = load_weights(replace(settings.backbone, name=name), None if backbone else stored["revision"])
    if weights.fingerprint != stored["fingerprint"]:
        raise C2PromptError(
            f"The weights of {name} are not those that {folder.path} was trained with. Give those as `backbone`."
        )

    members = members_of(settings, timeline, weights.backbone.architecture)
    shapes = [jax.eval_shape(member.method.init) for member in members]
    with audience():
        if describe_method(settings.method.name) != manifest.get("method"):
            note(f"The source of the method {settings.method.name} has changed since this model was trained.")
        checkpoint = folder.checkpoints.restore(shapes if settings.federation.mode == "alone" else shapes[0])
    if checkpoint is None:
        raise C2PromptError(f"{folder.path} has no checkpoint yet. Run it for at least one round.")
    prepared = weights.backbone.prepared(choose_precision(runtime, jax.local_devices()[0]), unroll=False, remat=False)
    frozen = jax.device_put(Frozen(prepared, members[0].method.first_block))
    centre = Centre.of(settings.data, settings.backbone.image_size)
    return Model(
        frozen, respondents_of(members, checkpoint.state, checkpoint.rounds_done - 1), timeline, centre, client
    )
