"""Powder (Piao et al., ICML 2024): a slot of prompts for each task, mixed by how related the tasks are."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax import relations
from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.arrays import Array, einsum, put_rows, size_in_bytes, take
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.methods.heads import Classifier, Heads, initial_heads, store_heads, uploads_of
from c2prompt_jax.methods.interface import Batch, Clients, Federation, LabelTokens, Method, Recipe, Round, pytree
from c2prompt_jax.methods.slots import ClientView, SlotObjective, SlotPredictor
from c2prompt_jax.prompts import Mixture, Slots, add_slots, coefficients, empty_pool, mix_slots, select_mixtures
from c2prompt_jax.schema import Blocks, Count, NonNegative, Positive
from c2prompt_jax.seeds import random_for

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class SlotSettings:
    name: str
    blocks: Blocks = (4, 5, 6)
    components: Count = 10
    prompt_length: Count = 8


@dataclass(frozen=True)
class Settings(SlotSettings):
    name: str = "powder"
    top_tasks: Count | None = 3
    relation_exponent: Positive = 30.0
    top_classes: Count = 3
    distillation_weight: NonNegative = 1.0
    temperature: Positive = 3.0


@pytree
class State:
    pool: Slots  # A slot for each holding.
    heads: Heads
    signatures: Array  # [H, Y, E, H, N]
    covered: Array  # [H, H] the slots that each signature covers
    relations: Array  # [H, H] R
    trained_relations: Array  # [H, H] R′: each row of R as it was when that slot was last trained
    self_relation: Array  # [K, Y] the largest entry of Q in each row of a client's classes


def blank_pool(settings: SlotSettings, federation: Federation) -> Slots:
    federation.check_blocks("method.blocks", settings.blocks)
    if settings.components > federation.width:
        raise C2PromptError(
            f"method.components is {settings.components}, but at most {federation.width} are orthogonal."
        )
    shape = len(settings.blocks), settings.components, settings.prompt_length, federation.width
    return empty_pool(len(federation.holding_tasks), *shape)


def with_new_slots(pool: Slots, seed: int, now: Round) -> Slots:
    noise = {name: np.zeros(leaf.shape, np.float32) for name, leaf in pool.items()}
    for holding in np.flatnonzero(now.new).tolist():
        for name, leaf in noise.items():
            leaf[holding] = random_for(seed, f"slot {name}", holding).normal(size=leaf.shape[1:])
    return add_slots(pool, noise, now.new)


def _sum_coefficients(slots: Slots, backbone: "Backbone", own: None, batch: Batch) -> Array:
    return einsum("by,betn->yetn", batch.membership, coefficients(batch.query, slots))


class Powder(Method):
    def __init__(self, settings: Settings, federation: Federation) -> None:
        self.settings, self.federation = settings, federation
        self.first_block = settings.blocks[0]

    def init(self) -> State:
        holdings, classes = len(self.federation.holding_tasks), self.federation.task_classes.shape[1]
        return State(
            pool=blank_pool(self.settings, self.federation),
            heads=initial_heads(self.federation),
            signatures=jnp.zeros((holdings, classes, len(self.settings.blocks), holdings, self.settings.components)),
            covered=jnp.zeros((holdings, holdings), bool),
            relations=jnp.eye(holdings),
            trained_relations=jnp.eye(holdings),
            self_relation=jnp.ones((self.federation.clients, classes)),
        )

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        state = replace(state, pool=with_new_slots(state.pool, self.federation.seed, now))
        state = self._sign(state, now, clients, "signatures", now.active, now.started)
        exponent, keep = self.settings.relation_exponent, self.settings.top_classes
        nearest, _ = relations.class_relations(state.signatures, state.covered, now.holding_ids, exponent, keep)
        clients.count_traffic(down=size_in_bytes(state.self_relation[0]))
        task_relations = relations.task_relations(state.signatures, state.covered, exponent)
        return replace(state, relations=task_relations, self_relation=nearest[..., 0])

    def train(self, state: State, now: Round, clients: Clients) -> Uploads:
        return self.train_slots(state, now, clients)[0]

    def train_slots(
        self, state: State, now: Round, clients: Clients, label_tokens: LabelTokens | None = None
    ) -> tuple[Uploads, Array]:
        """Also returns each client's coefficients, summed over its images of each of its classes, [K, E, N, Y]."""
        settings, recipe = self.settings, Recipe.of(self.federation.train)
        params = {"prompts": take(state.pool, now.holding_ids), "head": take(state.heads, now.task_ids)}
        own = ClientView(self._mixtures(state, now, now.holding_ids), params["prompts"], state.self_relation)
        weight = jnp.float32(settings.distillation_weight if now.number else 0)
        objective = SlotObjective(mix_slots(state.relations, state.pool), weight, settings.blocks, settings.temperature)
        trained = clients.minimise("training", objective, params, recipe, own, label_tokens=label_tokens)

        slot, head = (size_in_bytes(take(params[part], 0)) for part in ("prompts", "head"))
        clients.count_traffic(up=slot + head, down=min(self.selection(now)[0], now.started.sum()) * slot + head)
        return uploads_of(trained, params["prompts"], self.federation, now), trained.tally / recipe.epochs

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        rows = now.holding_ids
        return replace(
            state,
            pool=put_rows(state.pool, rows, uploads.prompts, uploads.active),
            heads=store_heads(state.heads, uploads.heads, now, uploads.active),
            trained_relations=put_rows(state.trained_relations, rows, state.relations[rows], uploads.active),
        )

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        return (
            self._sign(state, now, clients, "last signatures", now.leaving, now.ended) if now.leaving.any() else state
        )

    def predictor(self, state: State, now: Round) -> SlotPredictor:
        first_holdings = np.searchsorted(self.federation.holding_tasks, np.arange(len(now.started_tasks)))
        return SlotPredictor(
            mix_slots(state.relations, state.pool),
            self._mixtures(state, now, first_holdings),
            jnp.asarray(now.started),
            Classifier.of(state.heads, self.federation, now),
            self.settings.blocks,
        )

    def selection(self, now: Round) -> tuple[int, int]:
        """How many slots a task selects in this round, and the most that it does in any."""
        count = self.settings.top_tasks or len(now.started)
        return count, count

    def _mixtures(self, state: State, now: Round, holdings: np.ndarray) -> Mixture:
        return select_mixtures(state.relations, holdings, now.started, *self.selection(now))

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
        return replace(
            state,
            signatures=put_rows(state.signatures, now.holding_ids, signatures, who),
            covered=put_rows(state.covered, now.holding_ids, np.tile(slots, (len(who), 1)), who),
        )


build = Powder
