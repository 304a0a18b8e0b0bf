"""The Mahalanobis score (Lee et al., NeurIPS 2018) for any method: a frozen feature's distance to the nearest class."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, einsum, in_float32, in_float64, pytree
from c2prompt_jax.equations.drift import Drift
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.feature_statistics import GatheredStatistics, sums_and_gram, unchanged
from c2prompt_jax.methods.interface import Method
from c2prompt_jax.methods.markers import AtClient
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.methods.predictor import PixelPredictor, Predictor
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

State = dict[str, PyTree]  # The "method"'s own, the class "statistics", and the "gaussians" that are solved from them.


@pytree
class Gaussians:
    """One for each class. They share a covariance, which is the identity after `whitening`."""

    whitening: Array  # [D, D]
    means: Array  # [C, D] whitened
    seen: Array  # [C]

    @classmethod
    def of(cls, statistics: dict[str, np.ndarray]) -> "Gaussians":
        """The covariance is shrunk towards a sphere by D / (D + images), so that few images will do."""
        images, width = statistics["images"], len(statistics["gram"])
        means = statistics["sums"] / np.maximum(images, 1)[:, None]
        freedom = max(images.sum() - np.count_nonzero(images), 1)
        variances, basis = np.linalg.eigh((statistics["gram"] - means.T @ statistics["sums"]) / freedom)
        variances, shrinkage = variances.clip(0), width / (width + images.sum())
        whitening = basis / np.sqrt((1 - shrinkage) * variances + shrinkage * max(variances.mean(), 1e-6))
        return cls(in_float32(whitening), in_float32(means @ whitening), jnp.asarray(images > 0))

    def nearest_distance(self, features: Array) -> Array:
        whitened = einsum("bd,df->bf", features, self.whitening)
        return jnp.square(whitened[:, None] - self.means).sum(2).min(1, where=self.seen, initial=jnp.inf)


@pytree
class _Scoring(Predictor):
    inner: Predictor
    gaussians: Gaussians

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.inner.predict(backbone, hidden, query, task)

    def unknown_score(self, backbone: "Backbone", hidden: Array, query: Array) -> Array:
        return self.gaussians.nearest_distance(query)


@pytree
class _ScoringPixels(_Scoring, PixelPredictor):
    pass


def _statistics(classes: Array, backbone: "Backbone", own: None, batch: Batch) -> PyTree:
    return sums_and_gram(batch.query, len(classes), batch)


class WithMahalanobis(Method):
    """As a phase starts, its clients also send their class sums and a Gram matrix."""

    def __init__(self, inner: Method) -> None:
        self.inner, self.settings, self.federation = inner, inner.settings, inner.federation
        traits = "trains", "trains_heads", "has_client_models", "weighs_clients_itself"
        for name in (*traits, "first_block", "label_token_count", "aggregator"):
            setattr(self, name, getattr(inner, name))

    def init(self) -> State:
        rows, square = (
            jnp.zeros((count, self.federation.width)) for count in (self.federation.class_count, self.federation.width)
        )
        statistics = {"sums": rows, "images": rows[:, 0], "gram": square}
        return {
            "method": self.inner.init(),
            "statistics": statistics,
            "gaussians": Gaussians(square, rows, rows[:, 0] > 0),
        }

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if now.joining.any():
            function = Partial(_statistics, AtClient(np.arange(self.federation.class_count)))
            arrived = clients.pool("novelty statistics", function, augment=False)
            state = state | _solved(jax.tree.map(np.add, arrived, jax.device_get(state["statistics"])))
        return state | {"method": self.inner.start_phase(state["method"], now, clients)}

    def on_new_backbone(self, old_state: State, drift: Drift) -> State:
        moved = drift.sums(jax.device_get(old_state["statistics"]))
        return {"method": self.inner.on_new_backbone(old_state["method"], drift), **_solved(moved)}

    def predictor(self, state: State, now: Round) -> Predictor:
        return self._scoring(self.inner.predictor(state["method"], now), state)

    def personal_predictor(self, state: State, now: Round) -> Predictor | None:
        personal = self.inner.personal_predictor(state["method"], now)
        return personal and self._scoring(personal, state)

    def client_predictor(self, state: State, now: Round, client: int) -> Predictor:
        return self._scoring(self.inner.client_predictor(state["method"], now, client), state)

    def initial_client_memory(self) -> dict[str, PyTree]:
        return self.inner.initial_client_memory()

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        trained, uploads = self.inner.train(state["method"], now, clients)
        return state | {"method": trained}, uploads

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return state | {"method": self.inner.commit(state["method"], now, uploads)}

    def before_testing(self, state: State, now: Round, clients: Clients) -> State:
        return state | {"method": self.inner.before_testing(state["method"], now, clients)}

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        return state | {"method": self.inner.end_phase(state["method"], now, clients)}

    def gathered_statistics(self, state: State) -> GatheredStatistics:
        return GatheredStatistics(unchanged, **in_float64(state["statistics"]))

    def matrices(self, state: State) -> dict[str, Array]:
        return self.inner.matrices(state["method"])

    def trained_parameters(self, params: PyTree) -> dict[str, int]:
        return self.inner.trained_parameters(params)

    @staticmethod
    def _scoring(predictor: Predictor, state: State) -> Predictor:
        kind: Any = _ScoringPixels if isinstance(predictor, PixelPredictor) else _Scoring
        scoring: Predictor = kind(predictor, state["gaussians"])
        return scoring


def _solved(statistics: dict[str, np.ndarray]) -> State:
    return {"statistics": in_float32(statistics), "gaussians": Gaussians.of(statistics)}
