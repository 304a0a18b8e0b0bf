"""The vision transformer's layers. Products run in `dtype`; norms, softmax and the residual stream stay in float32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from c2prompt_jax.backbone.additions import NO_ADDITIONS, Additions
from c2prompt_jax.backbone.attention import PLAIN, Kernel, attend, attend_joined
from c2prompt_jax.backbone.products import cpu_product, product
from c2prompt_jax.base.arrays import Array

Dense = partial(nn.Dense, dot_general=product)
LayerNorm = partial(nn.LayerNorm, use_fast_variance=False)


class Embedding(nn.Module):
    """Normalised pixels [B, H, W, 3] to tokens [B, S, D]: any class token, any registers, and the patches."""

    patch: int
    width: int
    dtype: Any
    class_token: bool = True
    registers: int = 0
    norm_epsilon: float | None = None  # Of the norm that CLIP puts before its blocks.

    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        batch, side, zeros = len(pixels), pixels.shape[1] // self.patch, nn.initializers.zeros
        patches = pixels.reshape(batch, side, self.patch, side, self.patch, 3).transpose(0, 1, 3, 2, 4, 5)
        tokens = Dense(self.width, dtype=self.dtype, name="patches")(patches.reshape(batch, side * side, -1))
        leading = [self.param("class_token", zeros, (self.width,))[None]] if self.class_token else []
        leading += [self.param("registers", zeros, (self.registers, self.width))] if self.registers else []
        tokens = jnp.concatenate([*(jnp.broadcast_to(rows, (batch, *rows.shape)) for rows in leading), tokens], axis=1)
        tokens = tokens + self.param("positions", zeros, tokens.shape[1:])
        return tokens if self.norm_epsilon is None else LayerNorm(self.norm_epsilon, name="norm")(tokens)


class Block(nn.Module):
    """A pre-norm block over tokens [B, S, D]. With `class_token_only` it computes just that row, [B, 1, D].

    The first half of a `prefix` [B, L, D] goes before the projected keys, and its second half before the values.
    `visible` [n] says which of the first n tokens may be attended to.
    """

    heads: int
    mlp_width: int
    epsilon: float
    dtype: Any
    class_token_only: bool = False
    activation: str = "gelu"
    attention: Kernel = PLAIN
    cpu_products: bool = False

    @nn.compact
    def __call__(
        self,
        tokens: Array,
        prefix: Array | None = None,
        additions: Additions = NO_ADDITIONS,
        visible: Array | None = None,
    ) -> Array:
        batch, count, width = tokens.shape
        if visible is not None:
            before = 0 if prefix is None else prefix.shape[1] // 2
            visible = jnp.pad(visible, (before, count - len(visible)), constant_values=True)
        tokens = self.attention.arranged(tokens)
        normed = LayerNorm(self.epsilon, name="attention_norm")(tokens)
        attended = self._attended(normed, batch, prefix, additions, visible)
        if self.class_token_only:
            tokens = tokens.reshape(batch, -1, width)[:, :1]
        tokens = tokens + _project(self, additions, "output", width, attended.reshape(tokens.shape))
        return additions.add_adapters(tokens, _with_mlp(tokens, self, additions), self.dtype).reshape(batch, -1, width)

    @nn.nowrap
    def _attended(
        self, normed: Array, batch: int, prefix: Array | None, additions: Additions, visible: Array | None
    ) -> Array:
        width, names = normed.shape[-1], ("query", "key", "value")
        is_plain = prefix is None and not (
            self.class_token_only or additions.lora or self.is_mutable_collection("inputs")
        )
        if self.attention.platform == "gpu" and is_plain:
            # One product reads the tokens once, and so does its gradient.
            joined = jax.tree.map(
                lambda *parts: jnp.concatenate(parts, -1), *(self.get_variable("params", name) for name in names)
            )
            projected = Dense(3 * width, dtype=self.dtype, parent=None).apply({"params": joined}, normed)
            by_image = jnp.asarray(projected).reshape(batch, -1, 3 * width)
            return attend_joined(by_image, self.heads, self.attention, visible)
        asking = normed.reshape(batch, -1, width)[:, :1] if self.class_token_only else normed
        queries, keys, values = (
            _project(self, additions, name, width, inputs).reshape(batch, -1, width)
            for name, inputs in zip(names, (asking, normed, normed), strict=True)
        )
        if prefix is not None:
            key_prefix, value_prefix = jnp.split(prefix.astype(keys.dtype), 2, axis=1)
            keys, values = jnp.concatenate([key_prefix, keys], axis=1), jnp.concatenate([value_prefix, values], axis=1)
        return attend(queries, keys, values, self.heads, self.attention, visible)


class AttentionPooling(nn.Module):
    """SigLIP's stand-in for a class token: a learned probe attends to tokens [B, S, D], which gives [B, D]."""

    heads: int
    mlp_width: int
    epsilon: float
    dtype: Any
    activation: str

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        batch, _, width = tokens.shape
        dense = partial(Dense, width, dtype=self.dtype)
        probe = jnp.broadcast_to(self.param("probe", nn.initializers.zeros, (width,)), (batch, 1, width))
        attended = attend(
            dense(name="query")(probe), dense(name="key")(tokens), dense(name="value")(tokens), self.heads
        )
        return _with_mlp(dense(name="output")(attended).astype(jnp.float32), self)[:, 0]


def _with_mlp(tokens: Array, layer: Block | AttentionPooling, additions: Additions = NO_ADDITIONS) -> Array:
    project = partial(_project, layer, additions)
    expanded = project("expand", layer.mlp_width, LayerNorm(layer.epsilon, name="mlp_norm")(tokens))
    return tokens + project("contract", tokens.shape[-1], _ACTIVATIONS[layer.activation](expanded))


def _project(layer: Block | AttentionPooling, additions: Additions, name: str, width: int, inputs: Array) -> Array:
    """A dense layer with its LoRA. It records its input for a caller that makes the collection "inputs" mutable."""
    multiply = cpu_product if isinstance(layer, Block) and layer.cpu_products else product
    dense = Dense(width, dtype=layer.dtype, name=name, dot_general=multiply)
    if layer.is_mutable_collection("inputs"):
        dense.put_variable("inputs", "read", inputs)
    return additions.add_lora(name, inputs, dense(inputs), layer.dtype)


@jax.custom_jvp
def gelu(inputs: Array) -> Array:
    """The exact GELU. JAX's own goes through erfc, and keeps several arrays for its derivative."""
    return inputs * _normal_cdf(inputs)


@gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (inputs,), (tangent,) = primals, tangents
    slope = _normal_cdf(inputs) + inputs * jnp.exp(-0.5 * inputs * inputs) * (2 * math.pi) ** -0.5
    return gelu(inputs), slope * tangent


def _normal_cdf(inputs: Array) -> Array:
    return (0.5 + 0.5 * jax.lax.erf(inputs.astype(jnp.float32) * 0.5**0.5)).astype(inputs.dtype)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "quick_gelu": lambda inputs: inputs * jax.nn.sigmoid(1.702 * inputs),
    "tanh_gelu": partial(jax.nn.gelu, approximate=True),
}
