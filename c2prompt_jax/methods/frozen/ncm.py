"""The nearest class mean of the frozen features, by Euclidean distance or by cosine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from c2prompt_jax.base.arrays import Array
from c2prompt_jax.methods.interface import Batch, Clients, Round
from c2prompt_jax.methods.parts.solved import Solved, State, Statistics, class_sums

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings:
    name: str = "ncm"
    distance: Literal["euclidean", "cosine"] = "euclidean"


def _statistics(backbone: "Backbone", classes: Array, batch: Batch) -> Statistics:
    return class_sums(batch.query, classes, batch)


class NearestClassMean(Solved):
    Settings = Settings

    def init(self) -> State:
        return self.blank(self.federation.width)

    def gather(self, classes: np.ndarray, now: Round, clients: Clients) -> Statistics:
        return clients.pool("class sums", _statistics, classes)

    def solve(self, statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A logit is -½‖f - μ‖², less the part that all classes share, or the cosine times ‖f‖."""
        means = statistics["sums"] / np.maximum(statistics["images"], 1)[:, None]
        if self.settings.distance == "cosine":
            lengths = np.linalg.norm(means, axis=1, keepdims=True)
            return {"weight": means / lengths.clip(1e-30), "bias": np.zeros(len(means))}
        return {"weight": means, "bias": -0.5 * np.square(means).sum(1)}


build = NearestClassMean
