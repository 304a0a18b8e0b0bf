"""A network of one hidden layer, over features."""

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array
from c2prompt_jax.methods.parts.heads import Heads, apply_head

Perceptron = dict[str, Heads]


def initial_layer(key: Array, inputs: int, outputs: int) -> Heads:
    bound = inputs**-0.5
    return {
        "weight": jax.random.uniform(key, (outputs, inputs), minval=-bound, maxval=bound),
        "bias": jnp.zeros(outputs),
    }


def initial_perceptron(key: Array, inputs: int, hidden: int, outputs: int) -> Perceptron:
    first, second = jax.random.split(key)
    return {"hidden": initial_layer(first, inputs, hidden), "output": initial_layer(second, hidden, outputs)}


def apply_perceptron(params: Perceptron, features: Array) -> Array:
    """The hidden layer is normalised for each image, since batch statistics would depend on the micro-batch."""
    return apply_head(params["output"], jax.nn.relu(jax.nn.standardize(apply_head(params["hidden"], features))))
