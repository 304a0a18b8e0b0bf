"""The nearest class mean of the frozen features, by Euclidean distance or by cosine."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.methods import STATIC, Batch, ByClass, Clients, pytree
from c2prompt_jax.methods.feature_statistics import class_sums
from c2prompt_jax.methods.parts.solved import Solved, State, Statistics, class_counts

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings:
    name: str = "ncm"
    distance: Literal["euclidean", "cosine"] = "euclidean"
    pseudo_labels: bool = False


@pytree
class _ClassSums:
    class_count: int = field(metadata=STATIC)

    def of(self, backbone: "Backbone", own: None, batch: Batch) -> dict[str, ByClass]:
        return class_sums(batch.query, self.class_count, batch)


class NearestClassMean(Solved):
    Settings = Settings
    private_statistics = ("images", "sums")

    def init(self) -> State:
        return self.blank(self.federation.width)

    def gather(self, clients: Clients) -> Statistics:
        return clients.pool("class sums", Partial(_ClassSums.of, _ClassSums(self.federation.class_count)))

    def solve(self, statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A logit is -½‖f - μ‖², less the part that all classes share, or the cosine times ‖f‖."""
        means = statistics["sums"] / class_counts(statistics)[:, None]
        if self.settings.distance == "cosine":
            lengths = np.linalg.norm(means, axis=1, keepdims=True)
            return {"weight": means / lengths.clip(1e-30), "bias": np.zeros(len(means))}
        return {"weight": means, "bias": -0.5 * np.square(means).sum(1)}


build = NearestClassMean
