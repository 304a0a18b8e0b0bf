"""Products of tokens [..., in] with a matrix [in, out], in the form of a Flax layer's `dot_general`.

XLA uses a CPU's bfloat16 instructions only for a product whose result is float32.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array


def product(inputs: Array, kernel: Array, dimensions: Any, precision: Any = None) -> Array:
    """It has every kind of derivative, but a CPU computes those at the speed of float32."""
    if inputs.dtype == jnp.bfloat16:
        return _bfloat16_product(inputs, kernel, dimensions)
    return jax.lax.dot_general(inputs, kernel, dimensions, precision)


def cpu_product(inputs: Array, kernel: Array, dimensions: Any, precision: Any = None) -> Array:
    """It keeps to a CPU's bfloat16 instructions in the backward pass too, but has no forward-mode derivative."""
    return _cpu_product(inputs, kernel)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _bfloat16_product(inputs: Array, kernel: Array, dimensions: Any) -> Array:
    def into(result_type: Any) -> Array:
        return jax.lax.dot_general(inputs, kernel, dimensions, preferred_element_type=result_type).astype(inputs.dtype)

    result: Array = jax.lax.platform_dependent(cpu=partial(into, jnp.float32), default=partial(into, inputs.dtype))
    return result


@_bfloat16_product.defjvp
def _plain_jvp(dimensions: Any, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Under a gradient, the choice between platforms would be a branch that keeps a copy of the weights."""
    result, tangent = jax.jvp(partial(jax.lax.dot_general, dimension_numbers=dimensions), primals, tangents)
    return result, tangent


@jax.custom_vjp
def _cpu_product(inputs: Array, kernel: Array) -> Array:
    return _through_float32("...i,io->...o", inputs, kernel)


def _forward(inputs: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return _cpu_product(inputs, kernel), (inputs, kernel)


def _backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    inputs, kernel = operands
    return _through_float32("...o,io->...i", cotangent, kernel), _through_float32("...i,...o->io", inputs, cotangent)


_cpu_product.defvjp(_forward, _backward)


def _through_float32(subscripts: str, first: Array, second: Array) -> Array:
    return jnp.einsum(subscripts, first, second, preferred_element_type=jnp.float32).astype(first.dtype)
