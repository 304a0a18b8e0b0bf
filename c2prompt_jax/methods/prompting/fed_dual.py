"""DualPrompt (Wang et al., ECCV 2022) under FedAvg: a prefix for all images, and a keyed expert for each phase."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import Blocks, NonNegative, PrefixLength
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import STATIC, Batch, Clients, Federation, Method, Objective, Predictor, Round, pytree
from c2prompt_jax.methods.parts.heads import Classifier, Heads, apply_head, initial_heads, store_heads
from c2prompt_jax.methods.parts.prompts.keyed import Keyed, initial_keyed, key_cosines, pick, uniform
from c2prompt_jax.methods.parts.uploads import store_shared, train_shared

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings:
    name: str = "fed_dual"
    shared_blocks: Blocks = (0, 1)
    shared_length: PrefixLength = 10
    blocks: Blocks = (2, 3, 4)
    prompt_length: PrefixLength = 20
    key_weight: NonNegative = 1.0


@pytree
class State:
    prompts: Keyed  # The experts, and the prefix `shared` [its blocks, L, D].
    heads: Heads


def features(
    backbone: "Backbone", settings: Settings, prompts: Keyed, hidden: Array, query: Array, allowed: Array
) -> tuple[Array, Array]:
    """The feature [B, D] and the keys' loss [B], with each block's nearest expert among those `allowed` [J]."""
    cosines = key_cosines(query, prompts)
    experts, key_loss = pick(prompts, cosines, jnp.where(allowed, cosines, -jnp.inf).argmax(-1, keepdims=True))
    shared = prompts["shared"][:, None].repeat(len(query), axis=1)
    prefixes = dict(
        zip(settings.shared_blocks + settings.blocks, [*shared, *experts[:, :, 0].swapaxes(0, 1)], strict=True)
    )
    return backbone.finish(hidden, min(prefixes), prefixes=prefixes), key_loss


@pytree
class ExpertObjective(Objective):
    """`own` marks the client's expert, boolean [J]."""

    settings: Settings = field(metadata=STATIC)

    def logits(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> Array:
        feature, _ = features(backbone, self.settings, params["prompts"], batch.hidden, batch.query, own)
        return apply_head(params["head"], feature)

    def terms(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> tuple[dict[str, Array], None]:
        feature, key_loss = features(backbone, self.settings, params["prompts"], batch.hidden, batch.query, own)
        cross_entropy = losses.cross_entropy(apply_head(params["head"], feature), batch.labels, batch.class_mask)
        return {"cross_entropy": cross_entropy, "keys": self.settings.key_weight * key_loss}, None


@pytree
class ExpertPredictor(Predictor):
    prompts: Keyed
    trained: Array  # [J]
    classifier: Classifier
    settings: Settings = field(metadata=STATIC)

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.classifier(features(backbone, self.settings, self.prompts, hidden, query, self.trained)[0], task)


class FedDual(Method):
    Settings = Settings
    task_free_defaults: ClassVar = {"train.learning_rate": 1e-3}

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.first_block = min(settings.shared_blocks + settings.blocks)
        self._experts = federation.task_phases[:, None] == np.arange(federation.phases)
        federation.check_blocks("method.shared_blocks", settings.shared_blocks)
        federation.check_blocks("method.blocks", settings.blocks)

    @classmethod
    def refuse_conflicts(cls, settings: Any) -> None:
        if both := set(settings.shared_blocks) & set(settings.blocks):
            raise C2PromptError(f"Block {min(both)} is in both method.shared_blocks and method.blocks. Keep it in one.")

    def init(self) -> State:
        settings, federation = self.settings, self.federation
        experts = initial_keyed(federation, len(settings.blocks), federation.phases, settings.prompt_length)
        shared = uniform(federation, "shared", len(settings.shared_blocks), settings.shared_length)
        return State(experts | {"shared": shared}, initial_heads(federation))

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        objective, experts = ExpertObjective(self.settings), self._experts[now.task_ids]
        return state, train_shared(objective, state.prompts, state.heads, self.federation, now, clients, experts)[0]

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return State(store_shared(state.prompts, uploads), store_heads(state.heads, self.federation, now, uploads))

    def predictor(self, state: State, now: Round) -> ExpertPredictor:
        trained = jnp.asarray(self._experts[now.by_task(self.federation).started].any(0))
        return ExpertPredictor(state.prompts, trained, Classifier.of(state.heads, self.federation, now), self.settings)


build = FedDual
