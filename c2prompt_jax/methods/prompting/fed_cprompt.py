"""Fed-CPrompt (Bagwe et al., 2023) as Powder's repository runs it: `fed_coda` with FedAvg over the whole pool.

A contrastive loss holds an image's feature near the round's starting model, and away from the phase's.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, einsum, shares
from c2prompt_jax.base.schema import NonNegative
from c2prompt_jax.equations import losses
from c2prompt_jax.equations.prompts import Slots
from c2prompt_jax.methods import STATIC, Batch, Clients, Federation, Method, PerPhase, Predictor, Round, Rows, pytree
from c2prompt_jax.methods.parts.heads import Heads, apply_head, initial_heads, store_heads
from c2prompt_jax.methods.parts.prompts.prefix_slots import CodaObjective, Prefixer, PrefixSlots, PrefixSlotSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(PrefixSlotSettings):
    name: str = "fed_cprompt"
    pull: NonNegative = 1000.0
    push: NonNegative = 10.0
    margin: NonNegative = 1.0


@pytree
class State:
    pool: Slots  # A slot for each task.
    heads: Heads
    phase_pool: Slots  # The pool as the phase started.


@pytree
class ContrastiveObjective(CodaObjective):
    phase_start: Prefixer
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


class FedCPrompt(Method):
    Settings = Settings
    task_free_defaults: ClassVar = {"train.learning_rate": 1e-3}

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self._slots = PrefixSlots(settings, federation)
        self.first_block = settings.blocks[0]

    def init(self) -> State:
        pool = self._slots.init()
        return State(pool, initial_heads(self.federation), pool)

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        pool = self._slots.with_new_slots(state.pool, now)
        return replace(state, pool=pool, phase_pool=pool)

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        current = self._slots.prefixer(self._slots.other_slots(state.pool, now), now)
        started = now.by_task(self.federation).started
        phase_start = self._slots.prefixer(PerPhase(Rows(state.phase_pool, started)), now)
        objective = ContrastiveObjective(current, phase_start, jnp.asarray(now.phase == 0), self.settings)
        return state, self._slots.train(objective, state.pool, state.heads, now, clients)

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

    def predictor(self, state: State, now: Round) -> Predictor:
        return self._slots.predictor(state.pool, state.heads, now)


build = FedCPrompt
