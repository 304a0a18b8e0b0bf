"""Prompts that are trained under a head which the server solves from the global class Gaussians.

The head is their linear discriminant, and clients leave it as it is. So their prompts learn to move each image towards
its class's global mean, and the logits of all clients and tasks stay comparable. `docs/method.md` credits the sources.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, einsum, size_in_bytes, take, where_rows
from c2prompt_jax.base.schema import Count, Positive, Share
from c2prompt_jax.equations import discriminant
from c2prompt_jax.methods.interface import Batch, Clients, Federation, Round, pytree
from c2prompt_jax.methods.prompting import c2prompt

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(c2prompt.Settings):
    name: str = "c2prompt_plus"
    prompt_length: Count = 2
    cpa: bool = False
    lcdc: bool = False
    head_scale: Positive = 20.0
    shrinkage: Share = 0.7
    train_heads: bool = False


@pytree
class State(c2prompt.State):
    scatter: Array  # [D, D] of all queries so far, about their classes' global means.


def _scatter(backbone: "Backbone", means: Array, batch: Batch) -> Array:
    deviations = (batch.query - means[batch.labels]) * batch.mask[:, None]
    return einsum("bd,bf->df", deviations, deviations)


class C2PromptPlus(c2prompt.C2Prompt):
    Settings = Settings

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.trains_heads = settings.train_heads
        self.shares_distributions = True

    def init(self) -> State:
        return State(**vars(super().init()), scatter=jnp.zeros((self.federation.width,) * 2))

    def share_distributions(self, state: Any, now: Round, clients: Clients) -> Any:
        before, state = state.class_moments, super().share_distributions(state, now, clients)
        if self.settings.shrinkage < 1:
            means, width = state.class_moments.mean[self.federation.task_classes[now.task_ids]], self.federation.width
            clients.count_traffic(up=4 * width * (width + 1) // 2, down=size_in_bytes(means[0]), who=now.joining)
            scatter = discriminant.recentred(state.scatter, before, state.class_moments)
            state = replace(state, scatter=jnp.asarray(scatter + clients.pool("scatter", _scatter, means), jnp.float32))
        return self._with_solved_heads(state, now, clients)

    def _with_solved_heads(self, state: State, now: Round, clients: Clients) -> State:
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
        else:
            clients.count_traffic(down=size_in_bytes(take(heads, 0)))
        return replace(state, heads=heads)


build = C2PromptPlus
