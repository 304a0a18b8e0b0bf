"""Learning without Forgetting (Li and Hoiem, TPAMI 2017): the old classes' logits follow the old model's."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.schema import NonNegative, Positive
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import STATIC, Batch, Clients, PerPhase, Round, apply_head, pytree
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, State, Terms, WithTeacher
from c2prompt_jax.methods.parts.whole_model import WholeModel, WholeModelSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(WholeModelSettings):
    name: str = "lwf"
    distillation_weight: NonNegative = 0.5
    temperature: Positive = 2.0


@pytree
class DistillingLoss(ModelLoss):
    teacher: PyTree
    old_classes: Array  # [C]
    weight: float
    temperature: float = field(metadata=STATIC)

    def teach(self, backbone: "Backbone", start: Model, own: None, batch: Batch) -> Array:
        return apply_head(self.teacher["head"], self.features(backbone, self.teacher, batch))

    def further_terms(self, backbone: "Backbone", params: Model, features: Array, batch: Batch) -> Terms:
        assert batch.targets is not None
        logits = apply_head(params["head"], features)
        distillation = losses.soft_cross_entropy(logits, batch.targets, self.old_classes, self.temperature)
        return {"distillation": self.weight * distillation}


class Lwf(WithTeacher, WholeModel):
    Settings = Settings

    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        settings, loss, old = self.settings, ModelLoss(self.encoder), self.earlier_classes(now)
        if old.any():
            teacher = PerPhase(state["teacher"])
            loss = DistillingLoss(
                self.encoder, teacher, jnp.asarray(old), settings.distillation_weight, settings.temperature
            )
        distilled = old & (settings.distillation_weight > 0)
        return state | {"model": self.averaged(loss, state["model"], now, clients, further_rows=distilled)[0]}


build = Lwf
