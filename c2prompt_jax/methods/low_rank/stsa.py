"""STSA (Guan et al., WWW 2026): adapters learn the first phase, and ridge regression does the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.schema import Count, Index, PartShare, Positive
from c2prompt_jax.methods import Classifier, Clients, Predictor, Round, Rows
from c2prompt_jax.methods.parts import ridge_regression as ridge
from c2prompt_jax.methods.parts.adapted_ridge import AdaptedFeatures, RidgePredictor, blank_ridge, solved_ridge
from c2prompt_jax.methods.parts.encoders import Adapters, blocks_from
from c2prompt_jax.methods.parts.tuning import State, TaskLoss, Tuning, TuningSettings


@dataclass(frozen=True)
class Settings(TuningSettings):
    name: str = "stsa"
    first_block: Index = 0
    rank: Count = 64
    adapter_scale: Positive = 0.1
    adapter_dropout: PartShare = 0.1
    random_features: ridge.RandomFeatures = 1250
    regulariser: Positive | None = 1e6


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
        return super().init() | blank_ridge(self.federation.class_count, width)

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
        features = self._features(state, lambda drawn: drawn)
        state = state | solved_ridge(state["statistics"], features, clients, self.settings.regulariser)
        clients.send(Rows(state["ridge"], self.federation.seen_classes(now)))
        return state


build = Stsa
