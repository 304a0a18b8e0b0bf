"""C²Prompt (NeurIPS 2025), by the paper's equations: Powder with two additions.

Local class distribution compensation (LCDC) learns input tokens that pull a client's features of a class towards
that class's global distribution. Class-aware prompt aggregation (CPA) mixes components that serve the same classes.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from c2prompt_jax import aggregation
from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, size_in_bytes, take, where_rows
from c2prompt_jax.base.schema import Count, Epochs, NonNegative, Positive, Probability, Steps
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.equations import distributions, losses
from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.methods.interface import Batch, Clients, Federation, LabelTokens, Objective, Recipe, Round, pytree
from c2prompt_jax.methods.parts.uploads import by_real_class
from c2prompt_jax.methods.prompting import powder

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(powder.Settings):
    name: str = "c2prompt"
    cpa: bool = True
    tau: Positive = 0.1
    normalise_histograms: bool = True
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
class State(powder.State):
    class_moments: Moments  # Of every real class, over all tasks so far.
    compensation: Array  # [K, Y, L, D] each client's tokens for its current task. They never leave the client.


def class_moments(backbone: "Backbone", own: None, batch: Batch) -> Moments:
    return distributions.moments_of(batch.query, batch.membership)


@pytree
class CompensationObjective(Objective):
    """Eqs. 6-7: `own` holds the global mean and variance [Y, D] of the client's classes."""

    def terms(self, backbone: "Backbone", params: Array, own: PyTree, batch: Batch) -> tuple[dict[str, Array], None]:
        features = backbone.finish(backbone.encode(batch.pixels, 0, params[batch.labels]), 0)
        return {"compensation": losses.compensation(features, *take(own, batch.labels))}, None


class C2Prompt(powder.Powder):
    Settings = Settings

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.label_token_count = settings.lcdc_length if settings.lcdc and settings.lcdc_probability else 0
        self.shares_distributions = settings.lcdc
        if settings.cpa:
            self.aggregator = aggregation.class_aware(settings.tau, "unit" if settings.normalise_histograms else "none")

    def init(self) -> State:
        classes, width = self.federation.class_count, self.federation.width
        tokens = (self.federation.clients, self.federation.task_classes.shape[1], self.settings.lcdc_length, width)
        return State(
            **vars(super().init()),
            class_moments=Moments(jnp.zeros((classes, width)), jnp.zeros((classes, width)), jnp.zeros(classes)),
            compensation=jnp.zeros(tokens),
        )

    def start_phase(self, state: State, now: Round, clients: Clients) -> powder.State:  # type: ignore[override]
        if self.shares_distributions and now.joining.any():
            state = self.share_distributions(state, now, clients)
            state = self.compensate(state, now, clients) if self.settings.lcdc else state
        return super().start_phase(state, now, clients)

    def share_distributions(self, state: State, now: Round, clients: Clients) -> State:
        """Eqs. 4-5, for the clients that start a task."""
        local = clients.sum(
            "class statistics", class_moments, who=now.joining, combine=distributions.combine, arriving=True
        )
        clients.count_traffic(up=size_in_bytes(take(local, 0)), who=now.joining)
        classes = self.federation.task_classes[now.task_ids]
        return replace(state, class_moments=distributions.absorb(state.class_moments, local, classes))

    def variances(self, state: State) -> Array:
        floors = self.settings.variance_relative_floor, self.settings.variance_floor
        return distributions.usable_variance(state.class_moments, self.settings.variance_min_images, *floors)

    def compensate(self, state: State, now: Round, clients: Clients) -> State:
        settings, start = self.settings, np.zeros(state.compensation.shape, np.float32)
        for client in np.flatnonzero(now.joining):
            random = random_for(self.federation.seed, "compensation tokens", now.holding_ids[client])
            start[client] = random.normal(0, settings.lcdc_initial_std, start.shape[1:])
        targets = take((state.class_moments.mean, self.variances(state)), self.federation.task_classes[now.task_ids])
        clients.count_traffic(down=size_in_bytes(take(targets, 0)), who=now.joining)
        recipe = Recipe("adam", settings.lcdc_learning_rate, settings.lcdc_epochs, settings.lcdc_steps)
        trained = clients.minimise("compensation", CompensationObjective(), start, recipe, targets, who=now.joining)
        return replace(state, compensation=where_rows(jnp.asarray(now.joining), trained.params, state.compensation))

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:  # type: ignore[override]
        tokens = LabelTokens(state.compensation, self.settings.lcdc_probability) if self.label_token_count else None
        uploads, histograms = self.train_slots(state, now, clients, tokens)
        return state, uploads._replace(
            histograms=by_real_class(histograms, self.federation, now),
            class_statistics=state.class_moments if self.shares_distributions else None,
        )


build = C2Prompt
