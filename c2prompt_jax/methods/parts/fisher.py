"""The diagonal Fisher information of a model, as EWC and Fisher averaging weigh parameters by it."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.equations import losses
from c2prompt_jax.methods.objective import Batch, Objective

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


def fisher_information(objective: Objective, params: PyTree, backbone: "Backbone", batch: Batch) -> PyTree:
    """Σ p(y|x)·(∇ log p(y|x))² over a batch's images x and their labels y, in the shapes of `params`.

    Images go one at a time, since each has a gradient as large as the model.
    """

    def log_likelihood(params: PyTree, image: Batch) -> Array:
        logits = objective.logits(backbone, params, None, image)
        return -losses.cross_entropy(logits, image.labels, image.class_mask)[0]

    def add(total: PyTree, position: Array) -> tuple[PyTree, None]:
        value, gradient = jax.value_and_grad(log_likelihood)(params, batch.only(position[None]))
        weight = jnp.exp(value) * batch.mask[position]
        return jax.tree.map(lambda so_far, slope: so_far + weight * jnp.square(slope), total, gradient), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), jnp.arange(len(batch.mask)))[0]
