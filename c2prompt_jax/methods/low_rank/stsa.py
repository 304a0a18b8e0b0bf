"""STSA (Guan et al., WWW 2026): adapters learn the first phase, and ridge regression does the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.schema import Count, Index, PartShare, Positive
from c2prompt_jax.methods import STATIC, Batch, Classifier, Clients, Predictor, Round, Rows, pytree
from c2prompt_jax.methods.parts import ridge_regression as ridge
from c2prompt_jax.methods.parts.encoders import Adapters, Encoder, blocks_from
from c2prompt_jax.methods.parts.tuning import State, TaskLoss, Tuning, TuningSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(TuningSettings):
    name: str = "stsa"
    first_block: Index = 0
    rank: Count = 64
    adapter_scale: Positive = 0.1
    adapter_dropout: PartShare = 0.1
    random_features: ridge.RandomFeatures = 1250
    regulariser: Positive | None = 1e6


@pytree
class AdaptedFeatures:
    encoder: Encoder
    params: PyTree
    projection: PyTree  # [D, F], or None
    class_count: int = field(metadata=STATIC)

    def __call__(self, backbone: "Backbone", hidden: Array) -> Array:
        features = self.encoder.features(backbone, self.params, hidden, None)
        return features if self.projection is None else ridge.project(self.projection, features)

    def statistics(self, backbone: "Backbone", own: None, batch: Batch) -> PyTree:
        return ridge.sums_and_gram(self(backbone, batch.hidden), self.class_count, batch)


@pytree
class RidgePredictor(Predictor):
    features: AdaptedFeatures
    classifier: Classifier

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.classifier(self.features(backbone, hidden), task)


class Stsa(Tuning):
    Settings = Settings
    config_defaults: ClassVar = {
        **{"train.optimizer": "sgd", "train.learning_rate": 0.04, "train.momentum": 0.9},
        **{"train.weight_decay": 5e-4, "train.schedule": "cosine"},
    }

    def build_encoder(self) -> Adapters:
        settings, blocks = self.settings, blocks_from(self.settings.first_block, self.federation)
        return Adapters(blocks, settings.rank, settings.adapter_scale, settings.adapter_dropout)

    def init(self) -> State:
        width = self.settings.random_features or self.federation.width
        rows, counts = jnp.zeros((self.federation.class_count, width)), jnp.zeros(self.federation.class_count)
        statistics = {"sums": rows, "images": counts, "gram": jnp.zeros((width, width))}
        return super().init() | {"statistics": statistics, "ridge": {"weight": rows, "bias": counts}}

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        return state if self._adapts(now) else self._solved(state, now, clients)

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        who = now.active & self._adapts(now)
        return state, self.train_model(TaskLoss(self.encoder), state["model"], now, clients, who=who)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return super().commit(state, now, uploads) if self._adapts(now) else state

    def before_testing(self, state: State, now: Round, clients: Clients) -> State:
        return self._solved(state, now, clients) if self._adapts(now) else state

    def predictor(self, state: State, now: Round) -> Predictor:
        if self._adapts(now) and now.in_phase < self.federation.rounds_per_phase - 1:
            return super().predictor(state, now)
        classifier = Classifier.of_classes(state["ridge"], self.federation)
        return RidgePredictor(self._features(state, lambda drawn: drawn.draw()), classifier)

    def _adapts(self, now: Round) -> bool:
        """Whether this is the first phase with any images."""
        return bool((now.started == now.new).all() and now.new.any())

    def _features(self, state: State, obtain: Callable[..., PyTree]) -> AdaptedFeatures:
        count, federation = self.settings.random_features, self.federation
        projection = obtain(ridge.random_projection(federation.width, count)) if count else None
        return AdaptedFeatures(self.encoder, state["model"]["encoder"], projection, federation.class_count)

    def _solved(self, state: State, now: Round, clients: Clients) -> State:
        function = Partial(AdaptedFeatures.statistics, self._features(state, lambda drawn: drawn))
        statistics = jax.tree.map(
            np.add, clients.pool("Gram matrices", function, augment=False), jax.device_get(state["statistics"])
        )
        solved = {"statistics": statistics, "ridge": ridge.solve_ridge(statistics, self.settings.regulariser)}
        state = state | jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), solved)
        clients.send(Rows(state["ridge"], self.federation.seen_classes(now)))
        return state


build = Stsa
