"""Fisher-weighted averaging (Matena and Raffel, NeurIPS 2022): a client's say in a weight is its Fisher information."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np

from c2prompt_jax.base.schema import Positive
from c2prompt_jax.methods import Batch, Clients, Round, pytree
from c2prompt_jax.methods.parts.fisher import fisher_information
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, State
from c2prompt_jax.methods.parts.whole_model import WholeModel, WholeModelSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(WholeModelSettings):
    name: str = "fisher_avg"
    fisher_floor: Positive = 1e-12


@pytree
class LossWithFisher(ModelLoss):
    def summarise(self, backbone: "Backbone", params: Model, own: None, batch: Batch) -> Model:
        information: Model = fisher_information(self, params, backbone, batch)
        return information


def _weighed(floor: float, fisher: Model, update: Model) -> Model:
    weighed: Model = jax.tree.map(lambda weight, change: (weight + floor) * change, fisher, update)
    return weighed


class FisherAvg(WholeModel):
    Settings = Settings

    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        """θ = Σ(F + ε)θ_k / Σ(F + ε), for each value by itself."""
        floor = self.settings.fisher_floor
        weigh = partial(_weighed, floor)

        def merge(old: np.ndarray, weighed: np.ndarray, fisher: np.ndarray) -> np.ndarray:
            return old + weighed / (fisher + floor * max(1, int(clients.answered.sum())))

        totals = clients.merge("training", LossWithFisher(self.encoder), state["model"], self.recipe, weigh)
        return {"model": jax.tree.map(merge, state["model"], totals.params, totals.tally)}


build = FisherAvg
