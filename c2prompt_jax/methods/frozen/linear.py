"""A head trained on the frozen features. With no prompts, the head is what an aggregation rule works on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import Batch, Clients, Method, Objective, Predictor, Recipe, Round, pytree
from c2prompt_jax.methods.parts.heads import Classifier, Heads, apply_head, heads_of, initial_heads, store_heads
from c2prompt_jax.methods.parts.uploads import uploads_of

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings:
    name: str = "linear"


@pytree
class HeadObjective(Objective):
    def logits(self, backbone: "Backbone", params: PyTree, own: None, batch: Batch) -> Array:
        return apply_head(params, batch.query)

    def terms(self, backbone: "Backbone", params: PyTree, own: None, batch: Batch) -> tuple[dict[str, Array], None]:
        logits = self.logits(backbone, params, own, batch)
        return {"cross_entropy": losses.cross_entropy(logits, batch.labels, batch.class_mask)}, None


@pytree
class HeadPredictor(Predictor):
    classifier: Classifier

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.classifier(query, task)


class Linear(Method):
    Settings = Settings

    def init(self) -> Heads:
        return initial_heads(self.federation)

    def train(self, state: Heads, now: Round, clients: Clients) -> tuple[Heads, Uploads]:
        heads, recipe = heads_of(state, self.federation, now.task_ids), Recipe.of(self.federation.train)
        trained = clients.minimise("training", HeadObjective(), heads, recipe)
        return state, uploads_of(trained, heads, self.federation, now)

    def commit(self, state: Heads, now: Round, uploads: Uploads) -> Heads:
        return store_heads(state, self.federation, now, uploads._replace(heads=uploads.prompts))

    def predictor(self, state: Heads, now: Round) -> HeadPredictor:
        return HeadPredictor(Classifier.of(state, self.federation, now))


build = Linear
