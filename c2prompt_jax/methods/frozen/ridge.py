"""Ridge regression onto one-hot labels, from the frozen features or, as in RanPAC, a random ReLU layer over them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import Array, einsum
from c2prompt_jax.base.schema import Constraint, Positive
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.methods.interface import Batch, Clients, Round
from c2prompt_jax.methods.parts.solved import Solved, State, Statistics, class_sums

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_CANDIDATES = np.logspace(-3, 3, 25)  # Times the Gram matrix's mean eigenvalue.


@dataclass(frozen=True)
class Settings:
    name: str = "ridge"
    regulariser: Positive | None = None
    random_features: Annotated[int, Constraint(lambda count: 0 <= count <= 16_384, "from 0 to 16384")] = 0


def _project(projection: Array, query: Array) -> Array:
    return jax.nn.relu(einsum("bd,df->bf", query, projection))


def _statistics(
    features_of: Callable[[Array], Array], backbone: "Backbone", classes: Array, batch: Batch
) -> Statistics:
    features = features_of(batch.query) * batch.mask[:, None]
    return class_sums(features, classes, batch) | {"gram": einsum("bf,bg->fg", features, features)}


def choose_regulariser(eigenvalues: np.ndarray, sums: np.ndarray, images: float) -> float:
    """By generalised cross-validation, which needs only the statistics. `sums` [C, F] are in the eigenbasis."""
    candidates = _CANDIDATES[:, None] * (eigenvalues.mean() or 1.0)
    shrunk = eigenvalues + candidates
    residual = images - (np.square(sums).sum(0) * (shrunk + candidates) / np.square(shrunk)).sum(1)
    spare = images - (eigenvalues / shrunk).sum(1)
    # Near interpolation both are small differences of float32 sums, and their ratio is noise.
    reliable = (residual > 1e-4 * images) | (candidates[:, 0] == candidates.max())
    return float(candidates[np.where(reliable, residual / np.square(spare).clip(1e-30), np.inf).argmin(), 0])


class Ridge(Solved):
    Settings = Settings

    @cached_property
    def features(self) -> Callable[[Array], Array]:
        if not self.settings.random_features:
            return super().features
        shape = self.federation.width, self.settings.random_features
        return Partial(_project, random_for(0, "random features").normal(size=shape).astype(np.float32))

    @property
    def width(self) -> int:
        return int(self.settings.random_features or self.federation.width)

    def init(self) -> State:
        return self.blank(self.width, gram=jnp.zeros((self.width, self.width)))

    def gather(self, classes: np.ndarray, now: Round, clients: Clients) -> Statistics:
        clients.count_traffic(up=4 * self.width * (self.width + 1) // 2, who=now.joining)
        return clients.pool("Gram matrices", Partial(_statistics, self.features), classes)

    def solve(self, statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        eigenvalues, basis = np.linalg.eigh(statistics["gram"])
        eigenvalues, sums = eigenvalues.clip(0), statistics["sums"] @ basis
        regulariser = self.settings.regulariser or choose_regulariser(eigenvalues, sums, statistics["images"].sum())
        return {"weight": sums / (eigenvalues + regulariser) @ basis.T, "bias": np.zeros(len(sums))}


build = Ridge
