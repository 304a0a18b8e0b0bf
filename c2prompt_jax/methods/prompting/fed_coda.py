"""CODA-Prompt (Smith et al., CVPR 2023), federated: each task trains a slot, and every image's prefix draws on all."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, average_rows, shares, size_in_bytes, take
from c2prompt_jax.base.schema import Blocks, PrefixLength
from c2prompt_jax.equations import losses
from c2prompt_jax.equations.prompts import Slots, compose
from c2prompt_jax.methods.interface import (
    STATIC,
    Batch,
    Clients,
    Federation,
    Method,
    Objective,
    Predictor,
    Recipe,
    Round,
    pytree,
)
from c2prompt_jax.methods.parts.heads import Classifier, Heads, apply_head, heads_of, initial_heads, store_heads
from c2prompt_jax.methods.parts.pools import SlotSettings, blank_pool, with_new_slots
from c2prompt_jax.methods.parts.uploads import uploads_of

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(SlotSettings):
    name: str = "fed_coda"
    blocks: Blocks = (0, 1, 2, 3, 4)
    prompt_length: PrefixLength = 8


@pytree
class State:
    pool: Slots  # A slot for each task.
    heads: Heads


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


class FedCoda(Method):
    Settings = Settings
    task_free_defaults: ClassVar = {"train.learning_rate": 1e-3}

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.first_block = settings.blocks[0]

    def init(self) -> State:
        pool = blank_pool(len(self.federation.task_classes), self.settings, self.federation)
        return State(pool, initial_heads(self.federation))

    def start_phase(self, state: Any, now: Round, clients: Clients) -> Any:
        return replace(state, pool=with_new_slots(state.pool, self.federation.seed, now.by_task(self.federation)))

    def train(self, state: Any, now: Round, clients: Clients) -> tuple[Any, Uploads]:
        params = {
            "prompts": take(state.pool, now.task_ids),
            "head": heads_of(state.heads, self.federation, now.task_ids),
        }
        recipe = Recipe.of(self.federation.train)
        trained = clients.minimise("training", self.objective(state, now), params, recipe, now.task_ids)
        slot, head = (size_in_bytes(take(params[part], 0)) for part in ("prompts", "head"))
        clients.count_traffic(up=slot + head, down=now.by_task(self.federation).started.sum() * slot + head)
        return state, uploads_of(trained, params["prompts"], self.federation, now)

    def commit(self, state: Any, now: Round, uploads: Uploads) -> Any:
        pool = average_rows(state.pool, now.task_ids, uploads.prompts, uploads.images)
        return replace(state, pool=pool, heads=store_heads(state.heads, self.federation, now, uploads))

    def predictor(self, state: State, now: Round) -> CodaPredictor:
        return CodaPredictor(self.prefixer(state.pool, now), Classifier.of(state.heads, self.federation, now))

    def objective(self, state: Any, now: Round) -> CodaObjective:
        return CodaObjective(self.prefixer(state.pool, now))

    def prefixer(self, pool: Slots, now: Round) -> Prefixer:
        return Prefixer(pool, shares(jnp.asarray(now.by_task(self.federation).started, float)), self.settings.blocks)


build = FedCoda
