"""Stands in for the clients without training them, to learn the shapes and the traffic of a run in advance."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Shape

from c2prompt_jax.backbone.vit import Architecture, Backbone
from c2prompt_jax.backends.journal import Journal, Ledger
from c2prompt_jax.base.arrays import PyTree, take
from c2prompt_jax.methods.interface import Batch, Federation, LabelTokens, Objective, Recipe, Round, Trained


def example_batch(shape: Architecture, classes: int) -> Batch:
    """The shapes of a batch of one image, to trace a function with."""
    columns: Any = {
        "pixels": Shape((1, shape.image_size, shape.image_size, 3), np.float32),
        "hidden": Shape((1, shape.tokens, shape.width), np.float32),
        "query": Shape((1, shape.width), np.float32),
        "labels": Shape((1,), np.int32),
        "mask": Shape((1,), bool),
        "class_mask": Shape((classes,), bool),
    }
    return Batch(**columns)


class RehearsedClients(Ledger):
    """Implements `methods.interface.Clients`. Every sum is zero, and parameters come back as they were."""

    def __init__(self, backbone: Backbone, federation: Federation, now: Round, journal: Journal) -> None:
        super().__init__(now, journal)
        self._backbone, self._federation = backbone, federation

    def sum(
        self,
        purpose: str,
        function: Callable[..., PyTree],
        own: PyTree = None,
        who: np.ndarray | None = None,
        combine: Callable[[PyTree, PyTree], PyTree] | None = None,
        arriving: bool = False,
    ) -> PyTree:
        return self._zeros(lambda backbone, batch: function(backbone, take(own, 0), batch), (self._federation.clients,))

    def pool(
        self, purpose: str, function: Callable[..., PyTree], own: PyTree = None, who: np.ndarray | None = None
    ) -> PyTree:
        return self._zeros(lambda backbone, batch: function(backbone, take(own, 0), batch), ())

    def minimise(
        self,
        purpose: str,
        objective: Objective,
        params: PyTree,
        recipe: Recipe,
        own: PyTree = None,
        who: np.ndarray | None = None,
        label_tokens: LabelTokens | None = None,
    ) -> Trained:
        def tally(backbone: Backbone, batch: Batch) -> PyTree:
            start, first_own = take(jax.tree.map(jnp.asarray, (params, own)), 0)
            taught = batch._replace(targets=objective.teach(backbone, start, first_own, batch))
            return objective.terms(backbone, start, first_own, taught)[1]

        return Trained(params, self._zeros(tally, (self._federation.clients,)), jnp.zeros(self._federation.clients))

    def _zeros(self, function: Callable[[Backbone, Batch], PyTree], leading: tuple[int, ...]) -> PyTree:
        batch = example_batch(self._backbone.architecture, self._federation.class_mask.shape[1])
        shapes = jax.eval_shape(function, self._backbone, batch)
        return jax.tree.map(lambda leaf: np.zeros((*leading, *leaf.shape), leaf.dtype), shapes)
