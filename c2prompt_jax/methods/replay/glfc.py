"""GLFC (Dong et al., CVPR 2022): sigmoid losses on new images and exemplars, with each kind reweighted."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import optax

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.schema import NonNegative
from c2prompt_jax.methods import STATIC, Batch, Clients, PerPhase, Round, apply_head, pytree
from c2prompt_jax.methods.parts.rehearsal import ExemplarCount, Past, Rehearsal, RehearsalSettings, replay_logits
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, State, Terms, WithTeacher

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(RehearsalSettings):
    name: str = "glfc"
    exemplars: ExemplarCount = 500
    replay_weight: NonNegative = 1.0
    distillation_weight: NonNegative = 1.0
    gradient_compensation: bool = True


@pytree
class CompensatedLoss(ModelLoss):
    teacher: PyTree
    replay_weight: float
    distillation_weight: float
    compensates: bool = field(metadata=STATIC)

    def teach(self, backbone: "Backbone", start: Model, own: Past, batch: Batch) -> Array:
        return apply_head(self.teacher["head"], self.features(backbone, self.teacher, batch))

    def terms(self, backbone: "Backbone", params: Model, own: Past, batch: Batch) -> tuple[Terms, None]:
        replayed, logits = own.exemplars.draw(batch), apply_head(params["head"], self.features(backbone, params, batch))
        student, teacher = (replay_logits(self.encoder, backbone, model, replayed) for model in (params, self.teacher))
        new = self._of_images(logits, batch.targets, batch.real_labels, own)
        old = self._of_images(student, teacher, replayed.real_labels, own)
        return {f"new {name}": new[name] for name in new} | {
            f"old {name}": old[name] * replayed.mask for name in old
        }, None

    def combine(self, own: Past, totals: Terms) -> Terms:
        """An image's weight is its `gap`, divided by the mean of its kind in the batch."""
        new, old = (totals[f"{kind} weighted"] / (totals[f"{kind} gap"] + 1e-12) for kind in ("new", "old"))
        distillation = totals["new distillation"] + self.replay_weight * totals["old distillation"]
        weight = self.distillation_weight * own.old.any()
        return {"classification": new, "replay": self.replay_weight * old, "distillation": weight * distillation}

    def _of_images(self, logits: Array, teacher: Array | None, labels: Array, own: Past) -> Terms:
        def binary_cross_entropy(targets: Array) -> Array:
            return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, targets) * own.known, axis=1)

        assert teacher is not None
        one_hot = jax.nn.one_hot(labels, logits.shape[1])
        gap = jax.lax.stop_gradient(jax.nn.sigmoid(-(logits * one_hot).sum(1)))  # The true class's |σ − 1|.
        gap = jnp.where(self.compensates & own.old.any(), gap, 1)
        softened = jnp.where(own.old & ~own.current, jax.nn.sigmoid(teacher), one_hot)
        return {
            "gap": gap,
            "weighted": gap * binary_cross_entropy(one_hot),
            "distillation": binary_cross_entropy(softened),
        }


class Glfc(WithTeacher, Rehearsal):
    Settings = Settings

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        settings, teacher = self.settings, PerPhase(state["teacher"])
        weights = settings.replay_weight, settings.distillation_weight
        loss = CompensatedLoss(self.encoder, teacher, *weights, settings.gradient_compensation)
        return state, self.rehearse(loss, state, now, clients)


build = Glfc
