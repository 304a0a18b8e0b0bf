"""Ridge regression on the features of a trained encoder, from statistics that the clients add up."""

from dataclasses import field
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import STATIC, Array, PyTree, in_float32, pytree
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.feature_statistics import sums_and_gram
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.methods.parts import ridge_regression as ridge
from c2prompt_jax.methods.parts.encoders import Encoder
from c2prompt_jax.methods.parts.heads import Classifier
from c2prompt_jax.methods.predictor import Predictor

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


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
        return sums_and_gram(self(backbone, batch.hidden), self.class_count, batch)


@pytree
class RidgePredictor(Predictor):
    features: AdaptedFeatures
    classifier: Classifier

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.classifier(self.features(backbone, hidden), task)


def blank_ridge(class_count: int, width: int) -> dict[str, PyTree]:
    """The entries "statistics" and "ridge" of a method's state."""
    rows, counts = jnp.zeros((class_count, width)), jnp.zeros(class_count)
    statistics = {"sums": rows, "images": counts, "gram": jnp.zeros((width, width))}
    return {"statistics": statistics, "ridge": {"weight": rows, "bias": counts}}


def solved_ridge(
    earlier: PyTree, features: AdaptedFeatures, clients: Clients, regulariser: float | None
) -> dict[str, PyTree]:
    """Those entries, once the statistics of this phase's new images are added to the `earlier` ones."""
    arrived = clients.pool("Gram matrices", Partial(AdaptedFeatures.statistics, features), augment=False)
    statistics = jax.tree.map(np.add, arrived, jax.device_get(earlier))
    solved = {"statistics": statistics, "ridge": ridge.solve_ridge(statistics, regulariser, clients.repeats)}
    return dict(in_float32(solved))
