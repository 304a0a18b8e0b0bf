"""Powder (Piao et al., ICML 2024): a slot of prompts for each task, mixed by how related the tasks are."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, average_rows, einsum, put_rows, size_in_bytes, take
from c2prompt_jax.base.schema import Count, NonNegative, Positive
from c2prompt_jax.equations import relations
from c2prompt_jax.equations.prompts import Mixture, Slots, coefficients, mix_slots, select_mixtures
from c2prompt_jax.methods.interface import Batch, Clients, Federation, LabelTokens, Method, Recipe, Round, pytree
from c2prompt_jax.methods.parts.heads import Classifier, Heads, heads_of, initial_heads, store_heads
from c2prompt_jax.methods.parts.pools import SlotSettings, blank_pool, with_new_slots
from c2prompt_jax.methods.parts.slots import ClientView, SlotObjective, SlotPredictor
from c2prompt_jax.methods.parts.uploads import uploads_of

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(SlotSettings):
    name: str = "powder"
    slots: Literal["per_client", "per_task"] = "per_client"
    top_tasks: Count | None = 3
    relation_exponent: Positive = 30.0
    top_classes: Count = 3
    distillation_weight: NonNegative = 1.0
    temperature: Positive = 3.0


@pytree
class State:
    pool: Slots  # A slot for each holding, or for each task. H counts the slots here.
    heads: Heads
    signatures: Array  # [H, Y, E, H, N]
    covered: Array  # [H, H] the slots that each signature covers
    relations: Array  # [H, H] R
    trained_relations: Array  # [H, H] R′: each row of R as it was when that slot was last trained
    self_relation: Array  # [K, Y] the largest entry of Q in each row of a client's classes


def _sum_coefficients(slots: Slots, backbone: "Backbone", own: None, batch: Batch) -> Array:
    return einsum("by,betn->yetn", batch.membership, coefficients(batch.query, slots))


class Powder(Method):
    Settings = Settings
    task_free_defaults: ClassVar = {"method.top_tasks": None, "method.slots": "per_task"}

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.first_block = settings.blocks[0]
        self._per_task = settings.slots == "per_task"
        self._slot_tasks = np.arange(len(federation.task_classes)) if self._per_task else federation.holding_tasks

    def init(self) -> State:
        slots, classes = len(self._slot_tasks), self.federation.task_classes.shape[1]
        return State(
            pool=blank_pool(slots, self.settings, self.federation),
            heads=initial_heads(self.federation),
            signatures=jnp.zeros((slots, classes, len(self.settings.blocks), slots, self.settings.components)),
            covered=jnp.zeros((slots, slots), bool),
            relations=jnp.eye(slots),
            trained_relations=jnp.eye(slots),
            self_relation=jnp.ones((self.federation.clients, classes)),
        )

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        now = self._by_slot(now)
        state = replace(state, pool=with_new_slots(state.pool, self.federation.seed, now))
        state = self._sign(state, now, clients, "signatures", now.active, now.started)
        exponent, keep = self.settings.relation_exponent, self.settings.top_classes
        nearest, _ = relations.class_relations(state.signatures, state.covered, now.holding_ids, exponent, keep)
        clients.count_traffic(down=size_in_bytes(state.self_relation[0]))
        task_relations = relations.task_relations(state.signatures, state.covered, exponent)
        return replace(state, relations=task_relations, self_relation=nearest[..., 0])

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        return state, self.train_slots(state, now, clients)[0]

    def train_slots(
        self, state: State, now: Round, clients: Clients, label_tokens: LabelTokens | None = None
    ) -> tuple[Uploads, Array]:
        """Also returns each client's coefficients, summed over its images of each of its classes, [K, E, N, Y]."""
        settings, recipe, now = self.settings, Recipe.of(self.federation.train), self._by_slot(now)
        heads = heads_of(state.heads, self.federation, now.task_ids)
        params = {"prompts": take(state.pool, now.holding_ids), "head": heads if self.trains_heads else {}}
        mixtures, fixed_heads = self._mixtures(state, now, now.holding_ids), None if self.trains_heads else heads
        own = ClientView(mixtures, params["prompts"], state.self_relation, fixed_heads)
        weight = jnp.float32(settings.distillation_weight if now.number else 0)
        objective = SlotObjective(mix_slots(state.relations, state.pool), weight, settings.blocks, settings.temperature)
        trained = clients.minimise("training", objective, params, recipe, own, label_tokens=label_tokens)

        slot, head = (size_in_bytes(take(params[part], 0)) for part in ("prompts", "head"))
        clients.count_traffic(up=slot + head, down=min(self.selection(now)[0], now.started.sum()) * slot + head)
        return uploads_of(trained, params["prompts"], self.federation, now), trained.tally / recipe.epochs

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        rows = self._by_slot(now).holding_ids
        return replace(
            state,
            pool=average_rows(state.pool, rows, uploads.prompts, uploads.images),
            heads=store_heads(state.heads, self.federation, now, uploads) if self.trains_heads else state.heads,
            trained_relations=put_rows(state.trained_relations, rows, state.relations[rows], uploads.active),
        )

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        now = self._by_slot(now)
        ending = now.leaving & now.ended[now.holding_ids]
        return self._sign(state, now, clients, "last signatures", ending, now.ended) if ending.any() else state

    def predictor(self, state: State, now: Round) -> SlotPredictor:
        now = self._by_slot(now)
        of_task = self._slot_tasks == np.arange(len(now.started_tasks))[:, None]
        return SlotPredictor(
            mix_slots(state.relations, state.pool),
            self._mixtures(state, now, (of_task & now.started).argmax(1)),
            jnp.asarray(now.started),
            Classifier.of(state.heads, self.federation, now),
            self.settings.blocks,
        )

    def matrices(self, state: State) -> dict[str, Array]:
        return {"R": state.relations}

    def selection(self, now: Round) -> tuple[int, int]:
        """How many slots a task selects in this round, and the most that it does in any."""
        count = self.settings.top_tasks or len(self._slot_tasks)
        return count, count

    def _by_slot(self, now: Round) -> Round:
        return now.by_task(self.federation) if self._per_task else now

    def _mixtures(self, state: State, now: Round, slots: np.ndarray) -> Mixture:
        return select_mixtures(state.relations, slots, now.started, *self.selection(now))

    def _sign(
        self, state: State, now: Round, clients: Clients, purpose: str, who: np.ndarray, slots: np.ndarray
    ) -> State:
        """Renews the signatures of the clients `who`, over the given slots."""
        mixed = mix_slots(state.trained_relations, {name: state.pool[name] for name in ("K", "A")})
        sums = clients.sum(purpose, Partial(_sum_coefficients, mixed), who=who)
        share = slots.mean()
        clients.count_traffic(
            up=round(share * size_in_bytes(sums[0])), down=round(share * size_in_bytes(mixed)), who=who
        )
        signatures = sums * slots[:, None] / np.maximum(now.class_counts, 1, dtype=np.float32)[..., None, None, None]
        cleared = put_rows(state.signatures, now.holding_ids, np.zeros_like(signatures), who)
        return replace(
            state,
            signatures=average_rows(cleared, now.holding_ids, signatures, now.class_counts * who[:, None]),
            covered=put_rows(state.covered, now.holding_ids, np.tile(slots, (len(who), 1)), who),
        )


build = Powder
