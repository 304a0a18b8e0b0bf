"""Ridge regression onto one-hot labels, from the frozen features or, as in RanPAC, a random ReLU layer over them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import Array, PyTree, einsum
from c2prompt_jax.base.schema import Constraint, Positive
from c2prompt_jax.methods import STATIC, Batch, Clients, Drawn, Symmetric, pytree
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


@pytree
class _SumsAndGram:
    features_of: Callable[[Array], Array]
    class_count: int = field(metadata=STATIC)

    def of(self, backbone: "Backbone", own: None, batch: Batch) -> PyTree:
        features = self.features_of(batch.query) * batch.mask[:, None]
        gram = Symmetric(einsum("bf,bg->fg", features, features))
        return {**class_sums(features, self.class_count, batch), "gram": gram}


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
        return Partial(_project, self._projection.draw()) if self.settings.random_features else super().features

    @property
    def _projection(self) -> Drawn:
        return Drawn(0, "random features", (self.federation.width, self.settings.random_features))

    @property
    def width(self) -> int:
        return int(self.settings.random_features or self.federation.width)

    def init(self) -> State:
        return self.blank(self.width, gram=jnp.zeros((self.width, self.width)))

    def gather(self, clients: Clients) -> Statistics:
        features = Partial(_project, self._projection) if self.settings.random_features else self.features
        statistics = _SumsAndGram(features, self.federation.class_count)
        return clients.pool("Gram matrices", Partial(_SumsAndGram.of, statistics))

    def solve(self, statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        eigenvalues, basis = np.linalg.eigh(statistics["gram"])
        eigenvalues, sums = eigenvalues.clip(0), statistics["sums"] @ basis
        regulariser = self.settings.regulariser or choose_regulariser(eigenvalues, sums, statistics["images"].sum())
        return {"weight": sums / (eigenvalues + regulariser) @ basis.T, "bias": np.zeros(len(sums))}


build = Ridge
