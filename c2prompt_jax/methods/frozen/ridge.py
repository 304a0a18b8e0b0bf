"""Ridge regression onto one-hot labels, from the frozen features or, as in RanPAC, a random ReLU layer over them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.schema import Positive
from c2prompt_jax.methods import STATIC, Batch, Clients, Drawn, pytree
from c2prompt_jax.methods.feature_statistics import sums_and_gram
from c2prompt_jax.methods.parts.ridge_regression import (
    RandomFeatures,
    project,
    random_projection,
    solve_ridge,
)
from c2prompt_jax.methods.parts.solved import Solved, State, Statistics

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings:
    name: str = "ridge"
    regulariser: Positive | None = None
    random_features: RandomFeatures = 0
    pseudo_labels: bool = False


@pytree
class _SumsAndGram:
    features_of: Callable[[Array], Array]
    class_count: int = field(metadata=STATIC)

    def of(self, backbone: "Backbone", own: None, batch: Batch) -> PyTree:
        return sums_and_gram(self.features_of(batch.query), self.class_count, batch)


class Ridge(Solved):
    Settings = Settings
    private_statistics = ("images", "sums", "gram")

    @cached_property
    def features(self) -> Callable[[Array], Array]:
        return Partial(project, self._projection.draw()) if self.settings.random_features else super().features

    @property
    def features_at_clients(self) -> Callable[[Array], Array]:
        return Partial(project, self._projection) if self.settings.random_features else self.features

    @property
    def _projection(self) -> Drawn:
        return random_projection(self.federation.width, self.settings.random_features)

    @property
    def width(self) -> int:
        return int(self.settings.random_features or self.federation.width)

    def init(self) -> State:
        return self.blank(self.width, gram=jnp.zeros((self.width, self.width)))

    def gather(self, clients: Clients) -> Statistics:
        statistics = _SumsAndGram(self.features_at_clients, self.federation.class_count)
        return clients.pool("Gram matrices", Partial(_SumsAndGram.of, statistics))

    def solve(self, statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return solve_ridge(statistics, self.settings.regulariser, self.federation.repeats)


build = Ridge
