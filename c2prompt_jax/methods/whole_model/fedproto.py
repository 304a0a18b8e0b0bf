"""FedProto (Tan et al., AAAI 2022) with one shared model: features are pulled to their class's global mean."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, PyTree, where_rows
from c2prompt_jax.base.schema import NonNegative
from c2prompt_jax.methods import Batch, Clients, Round, Rows, pytree
from c2prompt_jax.methods.parts.gaussians import ClassSums, pooled_means, sums_by_class
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, State, Terms
from c2prompt_jax.methods.parts.whole_model import WholeModel, WholeModelSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(WholeModelSettings):
    name: str = "fedproto"
    prototype_weight: NonNegative = 0.1


@pytree
class PrototypeLoss(ModelLoss):
    prototypes: PyTree  # [C, D]
    class_weights: Array  # [C] 0 for a class that has no prototype yet

    def further_terms(self, backbone: "Backbone", params: Model, features: Array, batch: Batch) -> Terms:
        error = jnp.square(features - self.prototypes[batch.real_labels]).mean(1)
        return {"prototype": self.class_weights[batch.real_labels] * error}

    def summarise(self, backbone: "Backbone", params: Model, own: None, batch: Batch) -> ClassSums:
        return sums_by_class(self.features(backbone, params, batch), batch)


class FedProto(WholeModel):
    Settings = Settings

    def init(self) -> State:
        classes = self.federation.class_count
        return super().init() | {
            "prototypes": jnp.zeros((classes, self.federation.width)),
            "known": jnp.zeros(classes, bool),
        }

    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        prototypes = Rows(state["prototypes"], self.task_classes(now))
        loss = PrototypeLoss(self.encoder, prototypes, self.settings.prototype_weight * state["known"])
        model, sums = self.averaged(loss, state["model"], now, clients, weights=now.active * 1.0, summarise=True)
        arrived = where_rows(jnp.asarray(clients.answered), sums, dict.fromkeys(sums, 0))
        means, images = pooled_means(arrived, self.federation.task_classes[now.task_ids], self.federation.class_count)
        prototypes = where_rows(images > 0, means, state["prototypes"])
        return {"model": model, "prototypes": prototypes, "known": state["known"] | (images > 0)}


build = FedProto
