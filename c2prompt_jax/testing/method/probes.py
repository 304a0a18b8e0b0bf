"""Asks a request again under other conditions, in a form whose answers can be compared."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from c2prompt_jax.backends.memory import Entries, WithMemory
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.methods.recipe import Optimizer
from c2prompt_jax.methods.requests import Backend, Minimise, OverImages, Reply, Request
from c2prompt_jax.testing.method.findings import by_path, differs, first_difference, largest, located

_GRADIENT_ROUNDING = (
    2e-4  # A gradient that should be zero, as of distillation at a first step, reaches a fifth of this.
)


@dataclass(frozen=True)
class _SwitchableOptimizer(Optimizer):
    """The method's optimiser, but plain SGD if the learning rate is negative.

    Adam would hide a wrong scale and amplify rounding. The rate is traced, so this switch compiles no second step.
    """

    def build(self, peak_rate: Any, progress: Any) -> optax.GradientTransformation:
        own = optax.with_extra_args_support(super().build(jnp.abs(peak_rate), progress))

        def update(gradients: PyTree, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
            updates, state = own.update(gradients, state, params, **extra)
            either = jax.tree.map(
                lambda slope, step: jnp.where(peak_rate < 0, peak_rate * slope, step), gradients, updates
            )
            return either, state

        return optax.GradientTransformationExtraArgs(own.init, update)


def switchable(request: Request) -> Request:
    """The same request, whose compiled step `probe` can use too."""
    if not isinstance(request, Minimise):
        return request
    optimizer = _SwitchableOptimizer(**vars(request.recipe.optimizer))
    return replace(request, recipe=request.recipe._replace(optimizer=optimizer))


class _Echo:
    def answer(self, request: Request) -> Reply:
        return Reply(request, request.who)


def resolved(request: Any, memory: Entries) -> Any:
    """The request as a backend gets it, with arrays in the place of its markers."""
    return WithMemory(_Echo(), memory).answer(replace(request, keep=None)).values


def probe(backend: Backend, request: OverImages | Minimise) -> PyTree:
    """The answer to a resolved request. For training, it has the update of one step of SGD as its `params`.

    The rate is 1, so that the update stands out from the parameters' last bits. A second step would amplify rounding.
    """
    if not isinstance(request, Minimise):
        return backend.answer(request).values
    recipe = request.recipe._replace(learning_rate=-1.0, steps=1)
    trained = backend.answer(replace(request, recipe=recipe)).values
    if request.update_weights is not None:
        return trained
    return trained._replace(params=jax.tree.map(np.subtract, trained.params, jax.device_get(request.params)))


def changed_part(request: OverImages | Minimise, found: PyTree, wanted: PyTree) -> str | None:
    """Names what differs between two results of `probe` by more than rounding."""
    if not isinstance(request, Minimise):
        path = first_difference({"result": found}, {"result": wanted})
        return path and f"the {path} of {located(request.function)}"
    terms = located(request.objective.terms)
    updates, expected = by_path(found.params, "params"), by_path(wanted.params, "params")
    weight = 1.0 if request.update_weights is None else float(request.update_weights.sum())
    noise = weight * _GRADIENT_ROUNDING + 1e-5 * max(map(largest, expected.values()), default=0)
    for path, update in updates.items():
        if differs(update, expected[path], rounding=noise):
            return f"the update of {path} under {terms}"
    path = first_difference({"tally": found.tally}, {"tally": wanted.tally})
    return path and f"the {path} of {terms}"
