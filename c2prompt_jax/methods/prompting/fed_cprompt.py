"""Fed-CPrompt (Bagwe et al., 2023) as Powder's repository runs it: `fed_coda` with FedAvg over the whole pool.

A contrastive loss holds an image's feature near the round's starting model, and away from the phase's.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, einsum, shares
from c2prompt_jax.base.schema import NonNegative
from c2prompt_jax.equations import losses
from c2prompt_jax.equations.prompts import Slots
from c2prompt_jax.methods.interface import STATIC, Batch, Clients, Round, pytree
from c2prompt_jax.methods.parts.heads import apply_head, store_heads
from c2prompt_jax.methods.prompting import fed_coda

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(fed_coda.Settings):
    name: str = "fed_cprompt"
    pull: NonNegative = 1000.0
    push: NonNegative = 10.0
    margin: NonNegative = 1.0


@pytree
class State(fed_coda.State):
    phase_pool: Slots  # The pool as the phase started.


@pytree
class ContrastiveObjective(fed_coda.CodaObjective):
    phase_start: fed_coda.Prefixer
    first_phase: Array
    settings: Settings = field(metadata=STATIC)

    def teach(self, backbone: "Backbone", start: PyTree, own: Array, batch: Batch) -> Array:
        """The features of the round's and the phase's starting models, [B, 2, D]."""
        of_round = self.features(backbone, start, own, batch)
        of_phase = jax.lax.cond(
            self.first_phase, lambda: of_round, lambda: self.phase_start.features(backbone, batch.hidden, batch.query)
        )
        return jnp.stack([of_round, of_phase], axis=1)

    def terms(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> tuple[dict[str, Array], None]:
        assert batch.targets is not None
        features = self.features(backbone, params, own, batch)
        from_round, from_phase = jnp.square(features[:, None] - batch.targets).sum(-1).T
        return {
            "cross_entropy": losses.cross_entropy(apply_head(params["head"], features), batch.labels, batch.class_mask),
            "contrast": self.settings.pull * from_round
            - jnp.where(self.first_phase, 0, self.settings.push) * from_phase,
        }, None

    def weights(self, own: Array, labels: Array, mask: Array) -> dict[str, Array]:
        return {"contrast": mask * 1.0}

    def combine(self, own: Array, totals: dict[str, Array]) -> dict[str, Array]:
        hinge = jax.nn.relu(self.settings.margin + totals["contrast"])
        return totals | {"contrast": jnp.where(self.first_phase, totals["contrast"], hinge)}


class FedCPrompt(fed_coda.FedCoda):
    Settings = Settings

    def init(self) -> State:
        state = super().init()
        return State(state.pool, state.heads, state.pool)

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        state = super().start_phase(state, now, clients)
        return replace(state, phase_pool=state.pool)

    def objective(self, state: State, now: Round) -> ContrastiveObjective:
        current, phase_start = self.prefixer(state.pool, now), self.prefixer(state.phase_pool, now)
        return ContrastiveObjective(current, phase_start, jnp.asarray(now.phase == 0), self.settings)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        """A client's pool differs from the server's only in its own slot, so that slot is all that it need send."""
        parts = jax.nn.one_hot(now.task_ids, len(now.started_tasks)) * shares(uploads.images * 1.0)[:, None]
        pool = jax.tree.map(
            lambda stored, new, old: stored + einsum("kt,k...->t...", parts, new - old),
            state.pool,
            uploads.prompts,
            uploads.previous,
        )
        return replace(state, pool=pool, heads=store_heads(state.heads, self.federation, now, uploads))


build = FedCPrompt
