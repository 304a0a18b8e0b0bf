"""CFeD (Ma et al., IJCAI 2022): in each round, some clients review the old classes while the others learn the new."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.schema import Index, NonNegative, Positive
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import STATIC, Batch, Clients, PerPhase, Round, apply_head, pytree
from c2prompt_jax.methods.parts.rehearsal import ExemplarCount, Past, Rehearsal, RehearsalSettings, replay_logits
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, State, Terms, WithTeacher

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(RehearsalSettings):
    name: str = "cfed"
    exemplars: ExemplarCount = 500
    reviewers: Index = 1
    distillation_weight: NonNegative = 0.1
    temperature: Positive = 2.0


@pytree
class DividedLoss(ModelLoss):
    """`own.extra` says whether the client reviews."""

    teacher: PyTree
    weight: float
    temperature: float = field(metadata=STATIC)

    def terms(self, backbone: "Backbone", params: Model, own: Past, batch: Batch) -> tuple[Terms, None]:
        replayed, logits = own.exemplars.draw(batch), apply_head(params["head"], self.features(backbone, params, batch))
        student, teacher = (replay_logits(self.encoder, backbone, model, replayed) for model in (params, self.teacher))
        review = self.weight * losses.soft_cross_entropy(student, teacher, own.old, self.temperature) * replayed.mask
        learning = losses.cross_entropy(logits, batch.real_labels, own.known)
        return {"cross_entropy": jnp.where(own.extra, 0, learning), "review": jnp.where(own.extra, review, 0)}, None


class Cfed(WithTeacher, Rehearsal):
    Settings = Settings

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        settings = self.settings
        loss = DividedLoss(self.encoder, PerPhase(state["teacher"]), settings.distillation_weight, settings.temperature)
        return state, self.rehearse(loss, state, now, clients, self.reviewers(state, now))

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        learned = self.task_classes(now) & ~self.reviewers(state, now)[:, None]
        return state | {"model": self.store_model(state["model"], uploads, state["old"] | learned)}

    def reviewers(self, state: State, now: Round) -> np.ndarray:
        """Boolean [K]. The clients that changed tasks in this phase take turns, at most in every other round."""
        able, count = np.flatnonzero(now.active & now.joining & np.any(state["old"], axis=1)), self.settings.reviewers
        nobody = np.full(max(0, 2 * min(count, len(able)) - len(able)), -1)
        queue = np.concatenate([nobody, random_for(self.federation.seed, "reviewers", now.phase).permutation(able)])
        turn = min(count, len(able))
        return np.isin(np.arange(len(now.active)), np.roll(queue, -now.in_phase * turn)[:turn])


build = Cfed
