"""What a method is told about its run."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import jax
import numpy as np

from c2prompt_jax.base.arrays import Array
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.seeds import key_data_for
from c2prompt_jax.base.settings import Settings, TrainSettings
from c2prompt_jax.scenarios.repeats import NO_REPEATS, Repeats
from c2prompt_jax.scenarios.rounds import Round
from c2prompt_jax.scenarios.timeline import Timeline

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Federation:
    """What stays the same for the whole run. H counts holdings, and `base.arrays` has the other axis letters."""

    seed: int
    train: TrainSettings
    width: int
    depth: int
    clients: int
    phases: int
    class_count: int
    task_classes: np.ndarray  # [T, Y] the real class of each row of a task's head, padded with 0
    class_mask: np.ndarray  # [T, Y] which of those rows have training images
    holding_tasks: np.ndarray  # [H]
    task_phases: np.ndarray  # [T] the phase in which each task starts
    task_known: bool  # Whether the model is told a test image's task.
    rounds_per_phase: int = 1
    backbone: "Backbone" = field(default=cast("Backbone", None), repr=False)  # In float32, whatever `runtime` says.
    stable_slots: bool = True  # False in a run that the first release started. See `prompts.add_slots`.
    client_backbones: tuple["Backbone", ...] = field(default=(), repr=False)  # Those of `backbone.by_client`.
    is_private: bool = False  # If so, every client seems to have one image of each class of its task.
    repeats: Repeats = NO_REPEATS

    @classmethod
    def of(
        cls, timeline: Timeline, settings: Settings, backbone: "Backbone", stable_slots: bool = True
    ) -> "Federation":
        return cls(
            seed=settings.seed,
            train=settings.train,
            width=backbone.architecture.width,
            depth=backbone.architecture.depth,
            clients=timeline.clients,
            phases=timeline.phases,
            class_count=len(timeline.class_names),
            task_classes=timeline.task_classes,
            class_mask=timeline.class_mask,
            holding_tasks=timeline.holding_tasks,
            task_phases=timeline.first_phases,
            task_known=timeline.task_known,
            rounds_per_phase=timeline.rounds_per_phase,
            backbone=backbone,
            stable_slots=stable_slots,
            is_private=settings.privacy.is_on,
            repeats=timeline.repeats,
        )

    def key(self, purpose: str, *position: int) -> Array:
        """A random key that depends only on the seed, the purpose and a position such as the round."""
        return jax.random.wrap_key_data(
            jax.numpy.asarray(key_data_for(self.seed, purpose, *position)), impl="threefry2x32"
        )

    def seen_classes(self, now: Round) -> np.ndarray:
        """The real classes that the started tasks train on, boolean [C]."""
        trained = self.task_classes[self.class_mask & now.started_tasks[:, None]]
        return np.isin(np.arange(self.class_count), trained)

    def check_blocks(self, field: str, blocks: tuple[int, ...]) -> None:
        if blocks[-1] >= self.depth:
            raise C2PromptError(f"{field} includes block {blocks[-1]}, but the backbone's are 0 to {self.depth - 1}.")
