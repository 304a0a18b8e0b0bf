"""CODA-Prompt's pool: each task trains a slot, and every image's prefix draws on all started slots."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import STATIC, Array, PyTree, pytree, shares, take
from c2prompt_jax.base.schema import Blocks, PrefixLength
from c2prompt_jax.equations import losses
from c2prompt_jax.equations.prompts import Slots, compose
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.markers import Rows
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.parts.heads import Classifier, Heads, apply_head, heads_of
from c2prompt_jax.methods.parts.prompts.pools import SlotSettings, blank_pool, with_new_slots
from c2prompt_jax.methods.parts.uploads import uploads_of
from c2prompt_jax.methods.predictor import Predictor
from c2prompt_jax.methods.recipe import Recipe
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class PrefixSlotSettings(SlotSettings):
    blocks: Blocks = (0, 1, 2, 3, 4)
    prompt_length: PrefixLength = 8


@pytree
class Prefixer:
    pool: Slots
    weight: Array  # [T] 1 / (number started), or 0
    blocks: tuple[int, ...] = field(metadata=STATIC)

    def features(
        self, backbone: "Backbone", hidden: Array, query: Array, own: tuple[Array, Slots] | None = None
    ) -> Array:
        """[B, D]. `own` is a task and the slot that takes the place of its stored one."""
        others = self.weight if own is None else self.weight.at[own[0]].set(0)
        prefixes, _ = compose(query, self.pool, others)
        if own is not None:
            prefixes += compose(query, jax.tree.map(lambda leaf: leaf[None], own[1]), self.weight[own[0], None])[0]
        return backbone.finish(
            hidden, self.blocks[0], prefixes=dict(zip(self.blocks, prefixes.swapaxes(0, 1), strict=True))
        )


@pytree
class CodaObjective(Objective):
    """`own` is the client's task."""

    prefixer: Prefixer

    def features(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> Array:
        return self.prefixer.features(backbone, batch.hidden, batch.query, (own, params["prompts"]))

    def logits(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> Array:
        return apply_head(params["head"], self.features(backbone, params, own, batch))

    def terms(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> tuple[dict[str, Array], None]:
        logits = self.logits(backbone, params, own, batch)
        return {"cross_entropy": losses.cross_entropy(logits, batch.labels, batch.class_mask)}, None


@pytree
class CodaPredictor(Predictor):
    prefixer: Prefixer
    classifier: Classifier

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.classifier(self.prefixer.features(backbone, hidden, query), task)


@dataclass(frozen=True)
class PrefixSlots:
    settings: PrefixSlotSettings
    federation: Federation

    def init(self) -> Slots:
        return blank_pool(len(self.federation.task_classes), self.settings, self.federation)

    def with_new_slots(self, pool: Slots, now: Round) -> Slots:
        return with_new_slots(pool, self.federation, now.by_task(self.federation))

    def prefixer(self, pool: Any, now: Round) -> Prefixer:
        return Prefixer(pool, shares(jnp.asarray(now.by_task(self.federation).started, float)), self.settings.blocks)

    def other_slots(self, pool: Slots, now: Round) -> Rows:
        """What a client is sent of the pool, besides the slot that it trains."""
        started = now.by_task(self.federation).started
        return Rows(pool, started & (np.arange(len(started)) != now.task_ids[:, None]))

    def train(self, objective: CodaObjective, pool: Slots, heads: Heads, now: Round, clients: Clients) -> Uploads:
        params = {"prompts": take(pool, now.task_ids), "head": heads_of(heads, self.federation, now.task_ids)}
        trained = clients.minimise("training", objective, params, Recipe.of(self.federation.train), now.task_ids)
        return uploads_of(trained, params["prompts"], self.federation, now)

    def predictor(self, pool: Slots, heads: Heads, now: Round) -> CodaPredictor:
        return CodaPredictor(self.prefixer(pool, now), Classifier.of(heads, self.federation, now))
