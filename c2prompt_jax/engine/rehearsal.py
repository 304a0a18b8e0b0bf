"""Stands in for the clients without training them, to learn the shapes and the traffic of a run in advance."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.arrays import PyTree, take
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.engine.journal import Journal, Ledger
from c2prompt_jax.methods.interface import Batch, Federation, LabelTokens, Objective, Recipe, Round, Trained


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
        shape, classes = self._backbone.architecture, self._federation.class_mask.shape[1]
        batch = Batch(
            pixels=jnp.zeros((1, shape.image_size, shape.image_size, 3)),
            hidden=jnp.zeros((1, shape.tokens, shape.width)),
            query=jnp.zeros((1, shape.width)),
            labels=jnp.zeros(1, int),
            mask=jnp.ones(1, bool),
            class_mask=jnp.ones(classes, bool),
        )
        shapes = jax.eval_shape(function, self._backbone, batch)
        return jax.tree.map(lambda leaf: np.zeros((*leading, *leaf.shape), leaf.dtype), shapes)
