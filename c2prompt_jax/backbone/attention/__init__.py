"""Multi-head attention, plain or fused. A fused kernel never writes the scores to the device's main memory."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from c2prompt_jax.base.arrays import Array, product_precision


class Kernel(NamedTuple):
    """Which attention a backbone runs."""

    platform: str | None = None  # "gpu" or "tpu" for that platform's fused kernel, or None for the plain form.
    interpret: bool = False  # Whether a fused kernel is only interpreted, which tests its arithmetic on a CPU.

    def arranged(self, tokens: Array) -> Array:
        """Tokens [B, S, D] as a block should hold them, which for the GPU's kernel is as rows [B * S, D].

        XLA would otherwise lay them out as it does the prompts, batch last, and transpose them around every product.
        """
        if self.platform != "gpu":
            return tokens
        rows = tokens.reshape(-1, tokens.shape[-1])
        return rows if self.interpret else jnp.asarray(with_layout_constraint(rows, Layout((0, 1))))


PLAIN = Kernel()


def attend(
    queries: Array, keys: Array, values: Array, heads: int, kernel: Kernel = PLAIN, visible: Array | None = None
) -> Array:
    """Of queries [B, Q, D] over keys and values [B, S, D], or those that are `visible` [S]. The first must be."""
    if kernel.platform is None or queries.shape[1] == 1:  # One query has few scores to write.
        return _plain(queries, keys, values, heads, visible)
    # Pallas is slow to import, and a JAX that lacks one platform's backend must still run the other's kernel.
    if kernel.platform == "tpu":
        from c2prompt_jax.backbone.attention import tpu

        return tpu.attend(queries, keys, values, visible, heads, kernel.interpret)
    from c2prompt_jax.backbone.attention import gpu

    by_head = tuple(array.reshape(*array.shape[:2], heads, -1) for array in (queries, keys, values))
    return gpu.attend(by_head, visible, kernel.interpret).reshape(queries.shape)


def attend_joined(projected: Array, heads: int, kernel: Kernel, visible: Array | None = None) -> Array:
    """The GPU's kernel, on queries, keys and values side by side: [B, S, 3 D] gives [B, S, D]."""
    from c2prompt_jax.backbone.attention import gpu

    images = projected.shape[:2]
    return gpu.attend((projected.reshape(*images, 3, heads, -1),), visible, kernel.interpret).reshape(*images, -1)


def _plain(queries: Array, keys: Array, values: Array, heads: int, visible: Array | None) -> Array:
    q, k, v = (array.reshape(*array.shape[:2], heads, -1).swapaxes(1, 2) for array in (queries, keys, values))
    product = partial(jnp.einsum, precision=product_precision(q.dtype))
    scores = product("bhqd,bhsd->bhqs", q * q.shape[-1] ** -0.5, k).astype(jnp.float32)
    if visible is not None:
        scores = jnp.where(visible, scores, -jnp.inf)
    # Dividing after the product touches far fewer numbers than a softmax before it.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    attended = product("bhqs,bhsd->bhqd", weights.astype(v.dtype), v) / weights.sum(-1, keepdims=True)
    return attended.swapaxes(1, 2).reshape(queries.shape)
