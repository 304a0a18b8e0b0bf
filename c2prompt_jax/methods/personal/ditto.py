"""Ditto (Li et al., ICML 2021): each client trains its own model, which is held near the global one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import PyTree, take, where_rows
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import NonNegative
from c2prompt_jax.methods import (
    Batch,
    Clients,
    Federation,
    Memory,
    Predictor,
    Round,
    for_each_client,
    pytree,
    uploads_of,
)
from c2prompt_jax.methods.parts.adapting import Adapting, AdaptingSettings
from c2prompt_jax.methods.parts.tuning import ModelLoss, ModelPredictor, State, TaskLoss, Terms

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_PERSONAL = "personal"


@dataclass(frozen=True)
class Settings(AdaptingSettings):
    name: str = "ditto"
    proximal_weight: NonNegative = 1.0


@pytree
class TwoModelsLoss(TaskLoss):
    """Both models take their steps on the same batches. `own` is the global encoder and head, as received."""

    weight: float

    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[Terms, None]:
        plain = ModelLoss(self.encoder)
        encoder, head = jax.tree.map(jnp.subtract, plain.encoder_and_head(params[_PERSONAL], batch), own)
        apart = encoder, where_rows(batch.class_mask, head, dict.fromkeys(head, 0))
        distance = sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(apart))
        return super().terms(backbone, params, own, batch)[0] | {
            "personal": plain.terms(backbone, params[_PERSONAL], None, batch)[0]["cross_entropy"],
            "proximal": jnp.full(len(batch.mask), self.weight / 2 * distance),
        }, None


class Ditto(Adapting):
    Settings = Settings

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        if federation.train.clip_norm:
            raise C2PromptError(
                "ditto trains two models in one step, so train.clip_norm would let one's gradient shrink the other's. "
                "Unset it."
            )

    def initial_client_memory(self) -> dict[str, PyTree]:
        return {_PERSONAL: self.init()["model"]}

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        encoders = for_each_client(self.federation, state["model"]["encoder"])
        heads = take(state["model"]["head"], self.federation.task_classes[now.task_ids])
        params = {"prompts": encoders, "head": heads, _PERSONAL: Memory(_PERSONAL)}
        loss = TwoModelsLoss(self.encoder, self.settings.proximal_weight)
        trained = clients.minimise("training", loss, params, self.recipe, (encoders, heads), keep=_PERSONAL)
        return state, uploads_of(trained, encoders, self.federation, now)

    def personal_predictor(self, state: State, now: Round) -> Predictor:
        model: Any = Memory(_PERSONAL)
        return ModelPredictor(self.encoder, model, self.federation.task_classes)


build = Ditto
