"""Methods that train nothing: the server adds up statistics by real class, over all clients and tasks, and solves."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, in_float32, in_float64, pytree
from c2prompt_jax.equations.drift import Drift
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.feature_statistics import GatheredStatistics, UnitStatistics, unchanged, unit_features
from c2prompt_jax.methods.interface import Method
from c2prompt_jax.methods.markers import Rows
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.methods.parts.heads import Classifier, Heads
from c2prompt_jax.methods.parts.uploads import no_uploads
from c2prompt_jax.methods.predictor import Predictor
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_NOISE_SHARE = 0.3  # Chosen on validation images of CIFAR-100.

Statistics = dict[str, Array]  # `sums` [C, F] and `images` [C] by real class, and any others.


@pytree
class State:
    statistics: Statistics
    head: Heads  # Over the real classes.


@pytree
class SolvedPredictor(Predictor):
    features: Callable[[Array], Array]
    classifier: Classifier

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.classifier(self.features(query), task)


def class_counts(statistics: dict[str, np.ndarray]) -> np.ndarray:
    """To divide by: at least 1 or, in a private run, at least the deviation of that count's noise."""
    floor = np.sqrt(statistics["count_variance"]).clip(1e-9) if "count_variance" in statistics else 1
    return np.asarray(np.maximum(statistics["images"], floor))


def gram_noise_level(statistics: dict[str, np.ndarray]) -> float:
    """A share of the largest eigenvalue of the noise in a private Gram matrix, which is √(2Fσ²) by Wigner's law."""
    return float(_NOISE_SHARE * np.sqrt(2 * len(statistics["gram"]) * statistics["noise_variance"]))


@dataclass(frozen=True)
class _PseudoLabelled:
    """Stands for the clients `who` in `Solved.gather`."""

    clients: Clients
    who: np.ndarray
    predictor: SolvedPredictor
    seen: Array  # [C]

    def pool(self, purpose: str, function: Partial) -> PyTree:
        guessing = Partial(_with_guessed_labels, function, self.predictor, self.seen)
        return self.clients.pool(f"{purpose} without labels", guessing, who=self.who)


def _with_guessed_labels(
    function: Partial, predictor: SolvedPredictor, seen: Array, backbone: "Backbone", own: None, batch: Batch
) -> PyTree:
    guesses = jnp.where(seen, predictor.predict(backbone, batch.hidden, batch.query, None), -jnp.inf).argmax(1)
    relabelled = batch._replace(labels=guesses, labelled=batch.mask, classes=jnp.arange(len(seen)), class_mask=seen)
    return function(backbone, own, relabelled)


class Solved(Method):
    trains = False

    @classmethod
    def uses_unlabelled(cls, settings: Any) -> bool:
        return getattr(settings, "pseudo_labels", False)  # A user's subclass may have other settings.

    @classmethod
    def can_change_backbone(cls, settings: Any) -> bool:
        return not getattr(settings, "random_features", 0)

    @property
    def features(self) -> Callable[[Array], Array]:
        """From queries [B, D] to what the head sees, as a pytree."""
        return Partial(unchanged)

    @property
    def features_at_clients(self) -> Callable[[Array], Array]:
        """`features` as a request holds them, which may be with markers."""
        return self.features

    @abstractmethod
    def gather(self, clients: Clients) -> Statistics:
        """The statistics of the images that arrive in this phase."""

    def gather_privately(self, clients: Clients) -> Statistics:
        """Likewise, of features of length 1. They arrive with noise, and with its variance, in all and by class."""
        statistics = UnitStatistics(self.features_at_clients, self.federation.class_count, self.private_statistics)
        return clients.pool("class statistics", Partial(UnitStatistics.of, statistics), augment=False)

    @abstractmethod
    def solve(self, statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The head, in float64."""

    def blank(self, width: int, **others: Array) -> State:
        rows, counts = jnp.zeros((self.federation.class_count, width)), jnp.zeros(self.federation.class_count)
        noise = {"noise_variance": jnp.zeros(()), "count_variance": counts} if self.federation.is_private else {}
        return State({"sums": rows, "images": counts, **others, **noise}, {"weight": rows, "bias": counts})

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        """Clients without labels come second, and take the classes that the others' head gives their images."""
        if not now.joining.any():
            return state
        gather = self.gather_privately if self.federation.is_private else self.gather
        state = self._with_more(state, gather(clients))
        if (unlabelled := now.joining & now.unlabelled).any():
            guessing: Any = _PseudoLabelled(
                clients, unlabelled, self.predictor(state, now), state.statistics["images"] > 0
            )
            state = self._with_more(state, self.gather(guessing))
        clients.send(Rows(state.head, self._tested_classes(now)), now.active)
        return state

    def on_new_backbone(self, old_state: State, drift: Drift) -> State:
        return self._with_more(self.init(), drift.sums(jax.device_get(old_state.statistics)))

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        return state, no_uploads(self.federation, now)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return state

    def predictor(self, state: State, now: Round) -> SolvedPredictor:
        return SolvedPredictor(self._summed_features, Classifier.of_classes(state.head, self.federation))

    def gathered_statistics(self, state: State) -> GatheredStatistics:
        statistics = in_float64(state.statistics)
        images = class_counts(statistics) if self.federation.is_private else statistics["images"]
        return GatheredStatistics(self._summed_features, statistics["sums"], images, statistics.get("gram"))

    @property
    def _summed_features(self) -> Callable[[Array], Array]:
        return Partial(unit_features, self.features) if self.federation.is_private else self.features

    def _with_more(self, state: State, arrived: PyTree) -> State:
        statistics = jax.tree.map(lambda old, new: np.asarray(old, float) + new, state.statistics, arrived)
        return State(*in_float32((statistics, self.solve(statistics))))

    def _tested_classes(self, now: Round) -> np.ndarray:
        """The real classes that a client tells apart, boolean [K, C] or [C]."""
        if not self.federation.task_known:
            return self.federation.seen_classes(now)
        tested = np.zeros((self.federation.clients, self.federation.class_count), bool)
        np.put_along_axis(tested, self.federation.task_classes[now.task_ids], True, axis=1)
        return tested
