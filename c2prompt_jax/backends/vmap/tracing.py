"""Finds out, by tracing it, whether a piece of work reads an image's pixels or only its query.

Work on queries alone needs no image to be loaded, and no room for the backbone. A doubtful case counts as reading them.
"""

from collections.abc import Callable
from typing import Any

import jax

from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.shapes import example_batch
from c2prompt_jax.backends.vmap.steps import Client, Descent, Fold, Frozen
from c2prompt_jax.base.arrays import Array, PyTree, used_inputs
from c2prompt_jax.methods.interface import Batch, Predictor


def in_work(frozen: Frozen, work: Fold | Descent, client: Client) -> bool:
    """`client` has one client's values."""
    batch = example_batch(frozen.backbone.architecture, len(client.class_mask))
    return client.label_tokens is not None or _runs_backbone(_work, frozen.backbone, batch, work, client)


def in_predictor(frozen: Frozen, predictor: Predictor, task: int | None) -> bool:
    batch = example_batch(frozen.backbone.architecture, 1)
    return _runs_backbone(_predict, frozen.backbone, batch, predictor, task)


def _runs_backbone(function: Callable[..., PyTree], backbone: Backbone, batch: Batch, *others: Any) -> bool:
    costly = batch.pixels, batch.hidden, backbone
    program = jax.make_jaxpr(function)(*costly, batch._replace(pixels=None, hidden=None), *others)  # type: ignore[arg-type]
    return any(used_inputs(program)[: len(jax.tree.leaves(costly))])


def _work(pixels: Array, hidden: Array, backbone: Backbone, rest: Batch, work: Fold | Descent, client: Client) -> Any:
    batch = rest._replace(pixels=pixels, hidden=hidden)
    if isinstance(work, Fold):
        return work.function(backbone, client.own, batch)
    taught = batch._replace(targets=work.objective.teach(backbone, client.start, client.own, batch))
    return work.objective.terms(backbone, client.start, client.own, taught)


def _predict(
    pixels: Array, hidden: Array, backbone: Backbone, rest: Batch, predictor: Predictor, task: Array | None
) -> Array:
    return predictor.predict(backbone, hidden, rest.query, task)
