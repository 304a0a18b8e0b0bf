"""Finds out what a piece of work reads, by tracing it on shapes. A doubtful case counts as reading.

`size` is the number of images that it is traced with.
Work that reads only queries needs no image to be loaded, and no room for the backbone.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax

from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.shapes import example_batch, one_client
from c2prompt_jax.base.arrays import PyTree, used_inputs
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.methods.predictor import Predictor
from c2prompt_jax.methods.requests import Minimise, OverImages

_COSTLY = ("backbone", "pixels", "hidden", "views")


class _Trace:
    """Of `function(backbone, batch, *others)`."""

    def __init__(self, function: Callable[..., PyTree], backbone: Backbone, batch: Batch, *others: Any) -> None:
        self.program, self.result = jax.make_jaxpr(function, return_shape=True)(backbone, batch, *others)
        parts = {"backbone": backbone, **batch._asdict()}
        self._inputs = [name for name, part in parts.items() for _ in jax.tree.leaves(part)]

    def reads(self, *names: str) -> bool:
        return any(used and name in names for name, used in zip(self._inputs, used_inputs(self.program), strict=False))

    def outputs_that_ignore(self, name: str) -> tuple[bool, ...]:
        chosen = [index for index, each in enumerate(self._inputs) if each == name]
        return tuple(not reads for reads in _outputs_that_read(self.program.jaxpr, chosen))


def _outputs_that_read(jaxpr: Any, inputs: list[int]) -> list[bool]:
    """Looks inside jitted calls. Any other operation's outputs are taken to read all its inputs."""
    reached = {id(jaxpr.invars[index]) for index in inputs}
    for step in jaxpr.eqns:
        if given := [index for index, variable in enumerate(step.invars) if id(variable) in reached]:
            is_call = step.primitive.name in ("jit", "pjit")
            reads = _outputs_that_read(step.params["jaxpr"].jaxpr, given) if is_call else [True] * len(step.outvars)
            reached.update(map(id, compress(step.outvars, reads)))
    return [id(variable) in reached for variable in jaxpr.outvars]


def reads_pixels(backbone: Backbone, request: OverImages | Minimise, size: int) -> bool:
    if isinstance(request, Minimise):
        return request.variant is not None or _trace_training(_terms, backbone, request, size).reads(*_COSTLY)
    return _trace_pass(backbone, request, size).reads(*_COSTLY)


def reads_hidden(backbone: Backbone, request: Minimise, size: int) -> bool:
    return _trace_training(_terms, backbone, request, size).reads("hidden")


def predictor_reads_pixels(backbone: Backbone, predictor: Predictor, task: int | None) -> bool:
    batch = example_batch(backbone.architecture, 1, 1)
    return _Trace(_predict, backbone, batch, predictor, task).reads(*_COSTLY)


def unknown_score_reads_pixels(backbone: Backbone, predictor: Predictor) -> bool:
    return _Trace(_score_unknown, backbone, example_batch(backbone.architecture, 1, 1), predictor).reads(*_COSTLY)


def teacher_varies(backbone: Backbone, request: Minimise, size: int) -> bool:
    """Whether its targets for one view of an image may differ from step to step."""
    return _trace_training(_teach, backbone, request, size).reads("key", "keys", "step", "views")


def unmasked_leaves(backbone: Backbone, request: OverImages | Minimise, size: int) -> tuple[bool, ...]:
    """For each leaf of a function's result or an objective's tally, whether it ignores `batch.mask`."""
    if not isinstance(request, Minimise):
        return _trace_pass(backbone, request, size).outputs_that_ignore("mask")
    trace = _trace_training(_terms, backbone, request, size)
    return trace.outputs_that_ignore("mask")[len(jax.tree.leaves(trace.result[0])) :]


def _trace_pass(backbone: Backbone, request: OverImages, size: int) -> _Trace:
    batch = example_batch(backbone.architecture, request.now.class_counts.shape[1], size)
    return _Trace(_apply, backbone, batch, request.function, one_client(request.own))


def _trace_training(function: Callable[..., PyTree], backbone: Backbone, request: Minimise, size: int) -> _Trace:
    batch = example_batch(backbone.architecture, request.now.class_counts.shape[1], size, request.views)
    return _Trace(function, backbone, batch, request.objective, *one_client((request.params, request.own)))


def _apply(backbone: Backbone, batch: Batch, function: Callable[..., PyTree], own: PyTree) -> PyTree:
    return function(backbone, own, batch)


def _teach(backbone: Backbone, batch: Batch, objective: Any, params: PyTree, own: PyTree) -> PyTree:
    return objective.teach(backbone, params, own, batch)


def _terms(backbone: Backbone, batch: Batch, objective: Any, params: PyTree, own: PyTree) -> PyTree:
    return objective.terms(backbone, params, own, batch._replace(targets=objective.teach(backbone, params, own, batch)))


def _score_unknown(backbone: Backbone, batch: Batch, predictor: Predictor) -> PyTree:
    return predictor.unknown_score(backbone, batch.hidden, batch.query)


def _predict(backbone: Backbone, batch: Batch, predictor: Predictor, task: Any) -> PyTree:
    return predictor.predict(backbone, batch.hidden, batch.query, task)
