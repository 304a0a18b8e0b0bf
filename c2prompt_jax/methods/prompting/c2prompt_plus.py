"""Prompts that are trained under a head which the server solves from the global class Gaussians.

The head is their linear discriminant, and clients leave it as it is. So their prompts learn to move each image towards
its class's global mean, and the logits of all clients and tasks stay comparable. `docs/method.md` credits the sources.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, einsum, in_float32, in_float64, take, where_rows
from c2prompt_jax.base.schema import Count, Positive, Share
from c2prompt_jax.equations import discriminant
from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.equations.drift import Drift
from c2prompt_jax.methods import Batch, Clients, Federation, Method, Predictor, Round, Symmetric, pytree
from c2prompt_jax.methods.feature_statistics import GatheredStatistics
from c2prompt_jax.methods.parts.private_discriminant import PrivateDiscriminant
from c2prompt_jax.methods.parts.prompts.class_aware import ClassAwareSettings, class_aware_rule
from c2prompt_jax.methods.parts.prompts.class_statistics import gather_moments, no_moments, statistics_of
from c2prompt_jax.methods.parts.prompts.compensation import Compensation, CompensationSettings
from c2prompt_jax.methods.parts.prompts.related_slots import (
    TASK_FREE_DEFAULTS,
    RelatedSlots,
    RelatedSlotSettings,
    SlotState,
)

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(CompensationSettings, ClassAwareSettings, RelatedSlotSettings):
    name: str = "c2prompt_plus"
    prompt_length: Count = 2
    cpa: bool = False
    lcdc: bool = False
    head_scale: Positive = 20.0
    shrinkage: Share = 0.7
    train_heads: bool = False


@pytree
class State(SlotState):
    class_moments: Moments  # Of every real class, over all tasks so far.
    scatter: Array  # [D, D] of all queries so far, about their classes' global means.


def _scatter(backbone: "Backbone", means: Array, batch: Batch) -> Symmetric:
    deviations = (batch.query - means[batch.labels]) * batch.mask[:, None]
    return Symmetric(einsum("bd,bf->df", deviations, deviations))


class C2PromptPlus(Method):
    Settings = Settings
    task_free_defaults = TASK_FREE_DEFAULTS
    private_form = PrivateDiscriminant

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.trains_heads = settings.train_heads
        self._slots = RelatedSlots(settings, federation, self.trains_heads, gathers_histograms=True)
        self._compensation = Compensation(settings, federation)
        self.first_block, self.label_token_count = settings.blocks[0], self._compensation.token_count
        if settings.cpa:
            self.aggregator = class_aware_rule(settings)

    def init(self) -> State:
        scatter = jnp.zeros((self.federation.width,) * 2)
        return State(**vars(self._slots.init()), class_moments=no_moments(self.federation), scatter=scatter)

    @classmethod
    def can_change_backbone(cls, settings: Any) -> bool:
        return not settings.train_heads

    def on_new_backbone(self, old_state: State, drift: Drift) -> State:
        """The class Gaussians move, and the earlier tasks' slots start again from zero."""
        means, variances, images = in_float64(old_state.class_moments)
        kept_scatter = self.settings.shrinkage < 1
        scatter = drift.scatter(
            np.asarray(old_state.scatter) if kept_scatter else np.diag(images @ variances), images.sum()
        )
        has_images = (images > 0)[:, None]
        moments = drift.means(means) * has_images, scatter.diagonal() / images.sum() * has_images, images
        return replace(
            self.init(), class_moments=Moments(*in_float32(moments)), scatter=in_float32(scatter * kept_scatter)
        )

    def initial_client_memory(self) -> dict[str, PyTree]:
        return self._compensation.initial_memory()

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if now.joining.any():
            state = self._with_solved_heads(self._with_new_statistics(state, now, clients), now)
            if self.settings.lcdc:
                self._compensation.train(state.class_moments, now, clients)
        return self._slots.start_phase(state, now, clients)

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        uploads = self._slots.train(state, now, clients, self._compensation.label_tokens)
        return state, uploads._replace(class_statistics=state.class_moments)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return self._slots.commit(state, now, uploads)

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        return self._slots.end_phase(state, now, clients)

    def predictor(self, state: State, now: Round) -> Predictor:
        return self._slots.predictor(state, now)

    def gathered_statistics(self, state: State) -> GatheredStatistics:
        return statistics_of(state.class_moments, state.scatter if self.settings.shrinkage < 1 else None)

    def matrices(self, state: State) -> dict[str, Array]:
        return {"R": state.relations}

    def _with_new_statistics(self, state: State, now: Round, clients: Clients) -> State:
        moments = gather_moments(state.class_moments, self.federation, now, clients)
        if self.settings.shrinkage == 1:
            return replace(state, class_moments=moments)
        arriving = clients.pool("scatter", _scatter, moments.mean[self.federation.task_classes[now.task_ids]])
        scatter = discriminant.recentred(state.scatter, state.class_moments, moments) + arriving
        return replace(state, class_moments=moments, scatter=jnp.asarray(scatter, jnp.float32))

    def _with_solved_heads(self, state: State, now: Round) -> State:
        """Every task's head is solved anew, unless heads are trained: then only a task that starts takes one."""
        settings, moments = self.settings, state.class_moments
        variance = discriminant.pooled_variance(moments, settings.variance_relative_floor, settings.variance_floor)
        solved = discriminant.solve(
            moments, variance, discriminant.shrunk_correlation(state.scatter, settings.shrinkage)
        )
        # Distances grow with the width, so the scale is that of their mean over it.
        scale = settings.head_scale / self.federation.width
        rows = jax.tree.map(lambda leaf: jnp.asarray(scale * leaf, jnp.float32), solved)
        heads = take(rows, self.federation.task_classes)
        if self.trains_heads:
            heads = where_rows(jnp.asarray(now.by_task(self.federation).new), heads, state.heads)
        return replace(state, heads=heads)


build = C2PromptPlus
