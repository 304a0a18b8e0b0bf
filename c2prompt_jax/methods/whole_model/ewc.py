"""Online EWC (Kirkpatrick et al., PNAS 2017): a weight is held near its old value, by its Fisher information."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.schema import NonNegative, Probability
from c2prompt_jax.methods import Batch, Clients, PerPhase, Round, pytree
from c2prompt_jax.methods.parts.fisher import fisher_information
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, State, Terms
from c2prompt_jax.methods.parts.whole_model import WholeModel, WholeModelSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(WholeModelSettings):
    name: str = "ewc"
    penalty_weight: NonNegative = 1.0
    fisher_decay: Probability = 0.9


@pytree
class ElasticLoss(ModelLoss):
    anchor: PyTree
    fisher: PyTree
    weight: float

    def further_terms(self, backbone: "Backbone", params: Model, features: Array, batch: Batch) -> Terms:
        def penalty(value: Array, anchor: Array, fisher: Array) -> Array:
            return (fisher * jnp.square(value - anchor)).sum()

        total = sum(jax.tree.leaves(jax.tree.map(penalty, params, self.anchor, self.fisher)))
        return {"elastic": jnp.full(len(features), self.weight * total)}


def _fisher_and_images(loss: ModelLoss, model: Model, backbone: "Backbone", own: None, batch: Batch) -> PyTree:
    return fisher_information(loss, model, backbone, batch), batch.mask.sum()


class Ewc(WholeModel):
    Settings = Settings

    def init(self) -> State:
        model = super().init()["model"]
        return {"model": model, "anchor": model, "fisher": jax.tree.map(jnp.zeros_like, model)}

    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        loss = ModelLoss(self.encoder)
        if self.earlier_classes(now).any():
            loss = ElasticLoss(
                self.encoder, PerPhase(state["anchor"]), PerPhase(state["fisher"]), self.settings.penalty_weight
            )
        return state | {"model": self.averaged(loss, state["model"], now, clients)[0]}

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        """The clients whose tasks end add their images' mean Fisher information."""
        function = Partial(_fisher_and_images, ModelLoss(self.encoder), state["model"])
        total, images = clients.pool("Fisher information", function, who=now.leaving, augment=False)

        def decayed(old: Array, new: np.ndarray) -> Array:
            return jnp.asarray(self.settings.fisher_decay * old + new / images, jnp.float32)

        fisher = jax.tree.map(decayed, state["fisher"], total) if images else state["fisher"]
        return state | {"anchor": state["model"], "fisher": fisher}


build = Ewc
