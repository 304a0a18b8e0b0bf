"""A backend that answers with the right shapes and trains nothing, to check and to price a run in advance."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Shape
from jax.tree_util import Partial

from c2prompt_jax.backbone.vit import Architecture, Backbone
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.requests import Map, Mapped, Minimise, OverImages, Pool, Reply, Request, Trained


def example_batch(shape: Architecture, classes: int, size: int, views: int = 0) -> Batch:
    """The shapes of a batch of `size` images, to trace a function with."""
    image, key = (shape.image_size, shape.image_size, 3), _key_type()
    columns: Any = {
        "pixels": Shape((size, *image), np.float32),
        "hidden": Shape((size, shape.tokens, shape.width), np.float32),
        "query": Shape((size, shape.width), np.float32),
        "labels": Shape((size,), np.int32),
        "mask": Shape((size,), bool),
        "class_mask": Shape((classes,), bool),
        "classes": Shape((classes,), np.int32),
        "labelled": Shape((size,), bool),
        "views": Shape((size, views, *image), np.float32) if views else None,
        "keys": Shape((size,), key),
        "key": Shape((), key),
        "step": Shape((), np.int32),
    }
    return Batch(**columns)


def _key_type() -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


def one_client(tree: PyTree) -> PyTree:
    """The shapes of one client's part of values that have the client axis first."""
    return jax.tree.map(lambda leaf: Shape(np.shape(leaf)[1:], jnp.result_type(leaf)), tree)


@dataclass
class ShapesBackend:
    """Every sum is zero, and parameters come back as they were. It keeps the requests that it was given."""

    federation: Federation
    requests: list[Request] = field(default_factory=list)

    def answer(self, request: Request) -> Reply:
        self.requests.append(request)
        return Reply(self.blank_result(request), request.who)

    def blank_result(self, request: Request) -> PyTree:
        clients = len(request.who)
        if isinstance(request, Minimise):
            return self._untrained(request)
        assert isinstance(request, OverImages)
        shapes = self._shapes(request.function, request.own)
        if isinstance(request, Map):
            images = request.now.images * request.who
            mask: Any = np.arange(max(1, images.max())) < images[:, None]
            return Mapped(jax.tree.map(lambda leaf: np.zeros(mask.shape + leaf.shape[1:], leaf.dtype), shapes), mask)
        return _zeros(shapes, () if isinstance(request, Pool) else (clients,))

    def _untrained(self, request: Minimise) -> Trained:
        function = request.summary_pass().function if request.summarise else Partial(_tally, request.objective)
        clients, shapes = len(request.who), self._shapes(function, (request.params, request.own), request.views)
        tallies = _zeros(shapes, () if request.weigh else (clients,))
        params = request.params if request.update_weights is None else _zeros(one_client(request.params), ())
        return Trained(params, tallies, jnp.zeros(clients))

    def _shapes(self, function: Callable[[Backbone, PyTree, Batch], PyTree], own: PyTree, views: int = 0) -> PyTree:
        backbone = self.federation.backbone
        batch = example_batch(
            backbone.architecture, self.federation.class_mask.shape[1], self.federation.train.batch_size, views
        )
        # As an argument, the function's own arrays are traced too, as they are in a real run.
        return jax.eval_shape(lambda call, *given: call(*given), function, backbone, one_client(own), batch)


def _tally(objective: Objective, backbone: Backbone, values: tuple[PyTree, PyTree], batch: Batch) -> PyTree:
    taught = batch._replace(targets=objective.teach(backbone, *values, batch))
    return objective.terms(backbone, *values, taught)[1]


def _zeros(shapes: PyTree, leading: tuple[int, ...]) -> PyTree:
    return jax.tree.map(lambda leaf: np.zeros((*leading, *leaf.shape), leaf.dtype), shapes)
