"""Local class distribution compensation (LCDC, Eqs. 6-7).

A client learns input tokens that pull its features of a class towards that class's global Gaussian, and keeps them.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from c2prompt_jax.base.arrays import Array, PyTree, pytree, take
from c2prompt_jax.base.schema import Count, Epochs, NonNegative, Positive, Probability, Steps
from c2prompt_jax.equations import distributions, losses
from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.methods.clients import Clients, LabelTokens
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.markers import Drawn, Memory
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.recipe import Recipe
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_ENTRY = "compensation"  # [Y, L, D] a client's tokens for its current task.


@dataclass(frozen=True)
class CompensationSettings:
    lcdc: bool = True
    lcdc_length: Count = 3
    lcdc_probability: Probability = 0.5
    lcdc_epochs: Epochs = 5
    lcdc_steps: Steps | None = None
    lcdc_learning_rate: Positive = 0.01
    lcdc_initial_std: NonNegative = 0.02
    variance_min_images: Count = 2
    variance_relative_floor: NonNegative = 0.01
    variance_floor: Positive = 1e-4


@pytree
class CompensationObjective(Objective):
    """`own` holds the global mean and variance [Y, D] of the client's classes."""

    def terms(self, backbone: "Backbone", params: Array, own: PyTree, batch: Batch) -> tuple[dict[str, Array], None]:
        features = backbone.finish(backbone.encode(batch.pixels, 0, params[batch.labels]), 0)
        return {"compensation": losses.compensation(features, *take(own, batch.labels))}, None


@dataclass(frozen=True)
class Compensation:
    settings: Any
    federation: Federation

    @property
    def token_count(self) -> int:
        return self.settings.lcdc_length if self.settings.lcdc and self.settings.lcdc_probability else 0

    @property
    def label_tokens(self) -> LabelTokens | None:
        return LabelTokens(Memory(_ENTRY), self.settings.lcdc_probability) if self.token_count else None

    def initial_memory(self) -> dict[str, np.ndarray]:
        return {_ENTRY: np.zeros(self._shape, np.float32)}

    def variances(self, moments: Moments) -> Array:
        floors = self.settings.variance_relative_floor, self.settings.variance_floor
        return distributions.usable_variance(moments, self.settings.variance_min_images, *floors)

    def train(self, moments: Moments, now: Round, clients: Clients) -> None:
        """Has the clients that start a task learn its tokens."""
        settings, federation = self.settings, self.federation
        start = Drawn(federation.seed, "compensation tokens", self._shape, settings.lcdc_initial_std, now.holding_ids)
        targets = take((moments.mean, self.variances(moments)), federation.task_classes[now.task_ids])
        recipe = Recipe("adam", settings.lcdc_learning_rate, settings.lcdc_epochs, settings.lcdc_steps)
        clients.minimise("compensation", CompensationObjective(), start, recipe, targets, now.joining, keep=_ENTRY)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.federation.task_classes.shape[1], self.settings.lcdc_length, self.federation.width
