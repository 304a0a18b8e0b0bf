"""L2P (Wang et al., CVPR 2022) under FedAvg: one pool of keyed prompts, from which each image takes the nearest."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, einsum, shares
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import Blocks, Count, NonNegative
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import (
    STATIC,
    Batch,
    Clients,
    Federation,
    Keep,
    Memory,
    Method,
    Objective,
    Predictor,
    Round,
    Trained,
    pytree,
)
from c2prompt_jax.methods.parts.heads import Classifier, Heads, apply_head, initial_heads, store_heads
from c2prompt_jax.methods.parts.prompts.keyed import Keyed, initial_keyed, key_cosines, pick
from c2prompt_jax.methods.parts.uploads import store_shared, train_shared

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings:
    name: str = "fed_l2p"
    blocks: Blocks = (4, 5, 6)
    pool_size: Count = 20
    prompt_length: Count = 20
    top_prompts: Count = 5
    placement: Literal["prefix", "tokens"] = "prefix"
    key_weight: NonNegative = 1.0
    diversify: bool = True


@pytree
class State:
    pool: Keyed
    heads: Heads


def features(
    backbone: "Backbone", settings: Settings, pool: Keyed, hidden: Array, query: Array, frequency: Array | float = 1.0
) -> tuple[Array, Array, Array]:
    """The feature [B, D], the keys' loss [B] and the chosen prompts [B, E, U]. A `frequency` favours rare prompts."""
    cosines = key_cosines(query, pool)
    _, chosen = jax.lax.top_k(-frequency * (1 - cosines), settings.top_prompts)
    prompts, key_loss = pick(pool, cosines, chosen)
    if settings.placement == "prefix":  # Every chosen prompt's keys, and then their values.
        prompts = jnp.concatenate(jnp.split(prompts, 2, axis=3), axis=2)
    joined = prompts.reshape(*prompts.shape[:2], -1, prompts.shape[-1])
    by_block = dict(zip(settings.blocks, joined.swapaxes(0, 1), strict=True))
    placed = (None, by_block) if settings.placement == "prefix" else (by_block, None)
    return backbone.finish(hidden, settings.blocks[0], *placed), key_loss, chosen


@pytree
class PoolObjective(Objective):
    """`own` [E, N] is how often the client chose each prompt in earlier phases. The tally counts its choices."""

    settings: Settings = field(metadata=STATIC)

    def logits(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> Array:
        feature = features(backbone, self.settings, params["prompts"], batch.hidden, batch.query, shares(own))[0]
        return apply_head(params["head"], feature)

    def terms(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> tuple[dict[str, Array], Array]:
        feature, key_loss, chosen = features(
            backbone, self.settings, params["prompts"], batch.hidden, batch.query, shares(own)
        )
        cross_entropy = losses.cross_entropy(apply_head(params["head"], feature), batch.labels, batch.class_mask)
        uses = einsum("b,beun->en", batch.mask * 1.0, jax.nn.one_hot(chosen, self.settings.pool_size))
        return {"cross_entropy": cross_entropy, "keys": self.settings.key_weight * key_loss}, uses


@pytree
class PoolPredictor(Predictor):
    pool: Keyed
    classifier: Classifier
    settings: Settings = field(metadata=STATIC)

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.classifier(features(backbone, self.settings, self.pool, hidden, query)[0], task)


def _count_uses(uses: Array, trained: Trained) -> tuple[Array, Trained]:
    return uses + trained.tally, trained._replace(tally=None)


class FedL2P(Method):
    Settings = Settings
    task_free_defaults: ClassVar = {
        "train.learning_rate": 1e-3,
        "method.blocks": (0,),
        "method.pool_size": 10,
        "method.prompt_length": 5,
        "method.placement": "tokens",
        "method.diversify": False,
    }

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.first_block = settings.blocks[0]
        federation.check_blocks("method.blocks", settings.blocks)

    @classmethod
    def refuse_conflicts(cls, settings: Any) -> None:
        if settings.top_prompts > settings.pool_size:
            raise C2PromptError(f"method.top_prompts must be at most method.pool_size, which is {settings.pool_size}.")
        if settings.placement == "prefix" and settings.prompt_length % 2:
            raise C2PromptError("method.prompt_length must be even for a prefix: half are keys, half values.")

    def init(self) -> State:
        blocks, size = len(self.settings.blocks), self.settings.pool_size
        pool = initial_keyed(self.federation, blocks, size, self.settings.prompt_length)
        return State(pool, initial_heads(self.federation))

    def initial_client_memory(self) -> dict[str, Array]:
        """How often a client has chosen each prompt [E, N], so far and before this phase."""
        # Counting from 1 leaves the ranking among unused prompts to their keys.
        uses = jnp.ones((len(self.settings.blocks), self.settings.pool_size))
        return {"uses": uses, "past_uses": uses}

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if self.settings.diversify:
            clients.remember("past_uses", Memory("uses"))
        return state

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        objective, own, keep = PoolObjective(self.settings), Memory("past_uses"), Keep("uses", _count_uses)
        return state, train_shared(objective, state.pool, state.heads, self.federation, now, clients, own, keep=keep)[0]

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        heads = store_heads(state.heads, self.federation, now, uploads)
        return replace(state, pool=store_shared(state.pool, uploads), heads=heads)

    def predictor(self, state: State, now: Round) -> PoolPredictor:
        return PoolPredictor(state.pool, Classifier.of(state.heads, self.federation, now), self.settings)


build = FedL2P
