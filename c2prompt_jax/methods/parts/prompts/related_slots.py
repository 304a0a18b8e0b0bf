"""Powder's pool of prompts: a slot for each task, mixed by how related the tasks are."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, average_rows, einsum, put_rows, pytree, take
from c2prompt_jax.base.schema import Count, NonNegative, Positive
from c2prompt_jax.equations import relations
from c2prompt_jax.equations.prompts import Mixture, Slots, coefficients, mix_slots, select_mixtures
from c2prompt_jax.methods.clients import Clients, LabelTokens
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.markers import PerPhase, Rows
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.methods.parts.heads import Classifier, Heads, heads_of, initial_heads, store_heads
from c2prompt_jax.methods.parts.prompts.pools import SlotSettings, blank_pool, with_new_slots
from c2prompt_jax.methods.parts.prompts.slots import ClientView, HistogramObjective, SlotObjective, SlotPredictor
from c2prompt_jax.methods.parts.uploads import by_real_class, uploads_of
from c2prompt_jax.methods.recipe import Recipe
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

TASK_FREE_DEFAULTS = {"method.top_tasks": None, "method.slots": "per_task"}


@dataclass(frozen=True)
class RelatedSlotSettings(SlotSettings):
    slots: Literal["per_client", "per_task"] = "per_client"
    top_tasks: Count | None = 3
    relation_exponent: Positive = 30.0
    top_classes: Count = 3
    distillation_weight: NonNegative = 1.0
    temperature: Positive = 3.0


@pytree
class SlotState:
    """A method's state has these fields, and may add others."""

    pool: Slots  # A slot for each holding, or for each task. H counts the slots here.
    heads: Heads
    signatures: Array  # [H, Y, E, H, N]
    covered: Array  # [H, H] the slots that each signature covers
    relations: Array  # [H, H] R
    trained_relations: Array  # [H, H] R′: each row of R as it was when that slot was last trained
    self_relation: Array  # [K, Y] the largest entry of Q in each row of a client's classes


State = TypeVar("State", bound=SlotState)


def _sum_coefficients(slots: Slots, backbone: "Backbone", own: None, batch: Batch) -> Array:
    return einsum("by,betn->yetn", batch.membership, coefficients(batch.query, slots))


@dataclass(frozen=True)
class RelatedSlots:
    settings: Any
    federation: Federation
    trains_heads: bool = True
    gathers_histograms: bool = False
    # How many slots a task selects in a round, and the most that it does in any. By default both are `top_tasks`.
    selection: Callable[[Round], tuple[int, int]] | None = None

    @property
    def slot_tasks(self) -> np.ndarray:
        """The task of each slot, [H]."""
        per_task = self.settings.slots == "per_task"
        return np.arange(len(self.federation.task_classes)) if per_task else self.federation.holding_tasks

    @property
    def top_tasks(self) -> int:
        return int(self.settings.top_tasks or len(self.slot_tasks))

    def init(self) -> SlotState:
        slots, classes = len(self.slot_tasks), self.federation.task_classes.shape[1]
        return SlotState(
            pool=blank_pool(slots, self.settings, self.federation),
            heads=initial_heads(self.federation),
            signatures=jnp.zeros((slots, classes, len(self.settings.blocks), slots, self.settings.components)),
            covered=jnp.zeros((slots, slots), bool),
            relations=jnp.eye(slots),
            trained_relations=jnp.eye(slots),
            self_relation=jnp.ones((self.federation.clients, classes)),
        )

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        """Adds the new tasks' slots, and works out the relations between tasks and between classes."""
        slots = self._by_slot(now)
        state = replace(state, pool=with_new_slots(state.pool, self.federation, slots))
        state = self._renew_signatures(state, slots, clients, "signatures", slots.active, slots.started)
        exponent, keep = self.settings.relation_exponent, self.settings.top_classes
        nearest, _ = relations.class_relations(state.signatures, state.covered, slots.holding_ids, exponent, keep)
        task_relations = relations.task_relations(state.signatures, state.covered, exponent)
        return self.with_relations(replace(state, self_relation=nearest[..., 0]), now, task_relations)

    def with_relations(self, state: State, now: Round, task_relations: Array) -> State:
        """A slot whose signature never arrived is related to itself alone."""
        unsigned = self._by_slot(now).started & ~state.covered.any(1)
        return replace(state, relations=jnp.where(unsigned[:, None], jnp.eye(len(unsigned)), task_relations))

    def train(self, state: SlotState, now: Round, clients: Clients, tokens: LabelTokens | None = None) -> Uploads:
        settings, recipe, now = self.settings, Recipe.of(self.federation.train), self._by_slot(now)
        heads = heads_of(state.heads, self.federation, now.task_ids)
        params = {"prompts": take(state.pool, now.holding_ids), "head": heads if self.trains_heads else {}}
        mixtures = self._mixtures(state, now, now.holding_ids)
        fixed: Any = PerPhase(state.self_relation), None if self.trains_heads else PerPhase(heads)
        own = ClientView(mixtures, params["prompts"], *fixed)

        selected = np.zeros((self.federation.clients, len(self.slot_tasks)), bool)
        np.put_along_axis(selected, np.asarray(mixtures.selected), np.asarray(mixtures.weight) > 0, axis=1)
        mixed: Any = Rows(mix_slots(state.relations, state.pool), selected)
        weight = jnp.float32(settings.distillation_weight if now.number else 0)
        kind = HistogramObjective if self.gathers_histograms else SlotObjective
        objective = kind(mixed, weight, settings.blocks, settings.temperature)
        trained = clients.minimise("training", objective, params, recipe, own, label_tokens=tokens)

        uploads = uploads_of(trained, params["prompts"], self.federation, now)
        if not self.gathers_histograms:
            return uploads
        return uploads._replace(histograms=by_real_class(trained.tally / recipe.epochs, self.federation, now))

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
        if not ending.any():
            return state
        return self._renew_signatures(state, now, clients, "last signatures", ending, now.ended)

    def predictor(self, state: SlotState, now: Round) -> SlotPredictor:
        now = self._by_slot(now)
        of_task = self.slot_tasks == np.arange(len(now.started_tasks))[:, None]
        return SlotPredictor(
            mix_slots(state.relations, state.pool),
            self._mixtures(state, now, (of_task & now.started).argmax(1)),
            jnp.asarray(now.started),
            Classifier.of(state.heads, self.federation, now),
            self.settings.blocks,
        )

    def _by_slot(self, now: Round) -> Round:
        return now.by_task(self.federation) if self.settings.slots == "per_task" else now

    def _mixtures(self, state: SlotState, now: Round, slots: np.ndarray) -> Mixture:
        counts = self.selection(now) if self.selection else (self.top_tasks, self.top_tasks)
        return select_mixtures(state.relations, slots, now.started, *counts)

    def _renew_signatures(
        self, state: State, now: Round, clients: Clients, purpose: str, who: np.ndarray, slots: np.ndarray
    ) -> State:
        """Of the clients `who`, over the given slots."""
        mixed = mix_slots(state.trained_relations, {name: state.pool[name] for name in ("K", "A")})
        sums = clients.sum(purpose, Partial(_sum_coefficients, Rows(mixed, slots)), who=who)
        who = who & clients.answered
        signatures = sums * slots[:, None] / np.maximum(now.class_counts, 1, dtype=np.float32)[..., None, None, None]
        cleared = put_rows(state.signatures, now.holding_ids, np.zeros_like(signatures), who)
        return replace(
            state,
            signatures=average_rows(cleared, now.holding_ids, signatures, now.class_counts * who[:, None]),
            covered=put_rows(state.covered, now.holding_ids, np.tile(slots, (len(who), 1)), who),
        )
