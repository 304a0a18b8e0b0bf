"""TARGET (Zhang et al., ICCV 2023): the server synthesises images from the old model, and clients distil it on them."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import Array, PyTree, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import NonNegative, Positive
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import STATIC, Batch, Clients, PerPhase, Round, apply_head, on_server, pytree
from c2prompt_jax.methods.parts.synthesis import SynthesisSettings, Teacher, synthesise
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, State, Terms
from c2prompt_jax.methods.parts.whole_model import WholeModel, WholeModelSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(SynthesisSettings, WholeModelSettings):
    name: str = "target"
    distillation_weight: NonNegative = 25.0
    temperature: Positive = 2.0


@pytree
class SyntheticReplayLoss(ModelLoss):
    """Each real image brings one synthetic image with it."""

    synthetic: PyTree  # Images [M, H, W, 3], and the old model's logits [M, C] for them.
    old_classes: Array  # [C]
    weight: float
    temperature: float = field(metadata=STATIC)

    def further_terms(self, backbone: "Backbone", params: Model, features: Array, batch: Batch) -> Terms:
        rows = jax.vmap(lambda key: jax.random.randint(key, (), 0, len(self.synthetic[0])))(batch.keys)
        images, targets = take(self.synthetic, rows)
        logits = apply_head(params["head"], self.encoder.of_pixels(backbone, params["encoder"], images / 255))
        distillation = losses.soft_cross_entropy(logits, targets, self.old_classes, self.temperature)
        return {"distillation": self.weight * distillation}


class Target(WholeModel):
    Settings = Settings

    @classmethod
    def refuse_conflicts(cls, settings: Any) -> None:
        if settings.warmup_rounds >= settings.synthesis_rounds:
            raise C2PromptError(
                f"method.warmup_rounds is {settings.warmup_rounds} of {settings.synthesis_rounds} "
                "method.synthesis_rounds, which leaves none for the student. Lower it."
            )

    def init(self) -> State:
        count, federation = self.settings.synthesis_rounds * self.settings.synthesis_batch, self.federation
        side = federation.backbone.architecture.image_size
        synthetic = jnp.zeros((count, side, side, 3), jnp.uint8), jnp.zeros((count, federation.class_count))
        return super().init() | {"synthetic": synthetic}

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if not (old := self._distilled_classes(now)).any():
            return state
        backbone = replace(self.federation.backbone, remat=True)  # No planner sizes the server's batch.
        teacher = Teacher(self.encoder, backbone, state["model"], jnp.asarray(old), self.settings.synthesis_batch)
        key = self.federation.key("synthesis", now.phase)
        return state | {"synthetic": on_server(synthesise, self.settings, teacher, key)}

    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        settings, loss, old = self.settings, ModelLoss(self.encoder), self._distilled_classes(now)
        if old.any():
            synthetic = PerPhase(state["synthetic"])
            loss = SyntheticReplayLoss(
                self.encoder, synthetic, jnp.asarray(old), settings.distillation_weight, settings.temperature
            )
        return state | {"model": self.averaged(loss, state["model"], now, clients, further_rows=old)[0]}

    def _distilled_classes(self, now: Round) -> np.ndarray:
        return self.earlier_classes(now) & bool(self.settings.distillation_weight)


build = Target
