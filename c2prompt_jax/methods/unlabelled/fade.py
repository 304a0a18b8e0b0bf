"""FADE (Hong et al., KDD 2021): features learn to fool a shared discriminator of labelled and unlabelled clients."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.aggregation.averaging import weighted_mean
from c2prompt_jax.base.arrays import Array, PyTree, shares
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.schema import Count, Index, NonNegative
from c2prompt_jax.equations.losses import cross_entropy
from c2prompt_jax.methods import Batch, Clients, Round, apply_head, for_each_client, pytree
from c2prompt_jax.methods.parts.adapting import AdaptingSettings, DomainAdapting
from c2prompt_jax.methods.parts.heads import Heads
from c2prompt_jax.methods.parts.perceptron import apply_perceptron, initial_perceptron
from c2prompt_jax.methods.parts.tuning import State, TaskLoss, Terms

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(AdaptingSettings):
    name: str = "fade"
    tunes: Literal["lora", "prefix"] = "lora"
    source_rounds: Index = 1
    adversarial_weight: NonNegative = 1.0
    discriminator_width: Count = 256


def reversal_factor(progress: float) -> float:
    """From 0 at the start of the adaptation to nearly -1 at its end."""
    return float(1 - 2 / (1 + np.exp(-10 * progress)))


@pytree
class AdversarialLoss(TaskLoss):
    """The "prompts" are the "encoder" and the "discriminator"."""

    weight: float
    reversal: float  # Multiplies the gradient that the discriminator sends into the features.

    def encoder_and_head(self, params: PyTree, batch: Batch) -> tuple[PyTree, Heads]:
        return params["prompts"]["encoder"], params["head"]

    def terms(self, backbone: "Backbone", params: PyTree, own: None, batch: Batch) -> tuple[Terms, None]:
        features = self.encoder.in_training(backbone, params["prompts"]["encoder"], batch)
        classes = cross_entropy(apply_head(params["head"], features), batch.labels, batch.class_mask)
        fixed = jax.lax.stop_gradient(features)
        verdict = apply_perceptron(params["prompts"]["discriminator"], fixed + self.reversal * (features - fixed))
        domain = optax.sigmoid_binary_cross_entropy(verdict[:, 0], batch.labelled * 1.0)
        return {"cross_entropy": classes * batch.labelled, "domain": self.weight * domain}, None


class Fade(DomainAdapting):
    Settings = Settings

    def init(self) -> State:
        sizes = self.federation.width, self.settings.discriminator_width, 1
        return super().init() | {"discriminator": initial_perceptron(self.federation.key("discriminator"), *sizes)}

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if now.unlabelled.any() and self.settings.source_rounds >= self.federation.rounds_per_phase:
            note("method.source_rounds takes every round of a phase, so fade never adapts.")
        return super().start_phase(state, now, clients)

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        skipped, adapts = self.settings.source_rounds, self._adapts(now)
        progress = (now.in_phase - skipped) / (self.federation.rounds_per_phase - skipped) if adapts else 0.0
        loss = AdversarialLoss(self.encoder, self.settings.adversarial_weight * adapts, reversal_factor(progress))
        shared = {"encoder": state["model"]["encoder"], "discriminator": state["discriminator"]}
        copies, who = for_each_client(self.federation, shared), now.active & (adapts | ~now.unlabelled)
        return state, self.train_encoders(loss, copies, state["model"]["head"], now, clients, who=who)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        """The labelled and the unlabelled clients weigh half each."""
        sides = np.stack([~now.unlabelled, now.unlabelled & self._adapts(now)])
        weights: Array = shares(shares(jnp.asarray(sides * now.images) * uploads.active * 1.0).sum(0))
        if not weights.any():
            return state
        mean, head = weighted_mean(weights, uploads.prompts), self.store_task_rows(state["model"]["head"], now, uploads)
        return {"model": {"encoder": mean["encoder"], "head": head}, "discriminator": mean["discriminator"]}

    def _adapts(self, now: Round) -> bool:
        return bool(now.unlabelled.any() and now.in_phase >= self.settings.source_rounds)


build = Fade
