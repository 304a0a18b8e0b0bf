"""The frozen ViT as a pytree, cut so that passes can share the blocks that no prompt reaches."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from c2prompt_jax.backbone.layers import AttentionPooling, Block, Embedding, LayerNorm
from c2prompt_jax.base.arrays import Array, PyTree, take


@dataclass(frozen=True)
class Architecture:
    width: int
    depth: int
    heads: int
    mlp_width: int
    patch: int
    image_size: int
    epsilon: float
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    activation: str = "gelu"
    class_token: bool = True  # Without one, the feature is pooled from the patches by attention.
    registers: int = 0
    input_norm: bool = False

    @property
    def leading_tokens(self) -> int:
        """Those before the patches."""
        return self.class_token + self.registers

    @property
    def tokens(self) -> int:
        return self.leading_tokens + (self.image_size // self.patch) ** 2

    @property
    def parameters(self) -> int:
        """Those of the blocks' matrices, which are nearly all."""
        return self.depth * self.width * (4 * self.width + 2 * self.mlp_width)


@struct.dataclass
class Backbone:
    """Weights and the ways to run them. Pass it to jitted functions as an argument, so that it is never a constant."""

    embedding: PyTree
    blocks: PyTree  # Stacked, to be scanned, which compiles sooner; or a tuple, to be unrolled, which runs faster.
    final_norm: PyTree
    architecture: Architecture = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False, default="float32")
    remat: bool = struct.field(pytree_node=False, default=False)
    pooling: PyTree = None

    def embed(self, pixels: Array) -> Array:
        """Pixels [B, H, W, 3] in [0, 1] to the first block's input [B, S, D]."""
        shape = self.architecture
        normalised = (pixels - jnp.array(shape.pixel_mean)) / jnp.array(shape.pixel_std)
        norm_epsilon = shape.epsilon if shape.input_norm else None
        layer = Embedding(shape.patch, shape.width, self.dtype, shape.class_token, shape.registers, norm_epsilon)
        return _apply(layer, self.embedding, normalised)

    def advance(self, tokens: Array, start: int, stop: int) -> Array:
        """Runs blocks `start` to `stop - 1` over tokens [B, S, D]."""
        if isinstance(self.blocks, tuple) or stop - start < 2:
            for index in range(start, stop):
                tokens = self.apply_block(self.block(index), tokens)
            return tokens
        stack = take(self.blocks, slice(start, stop))
        return jax.lax.scan(lambda tokens, block: (self.apply_block(block, tokens), None), tokens, stack)[0]

    def finish(
        self,
        tokens: Array,
        start: int,
        prompts: Mapping[int, Array] | None = None,
        prefixes: Mapping[int, Array] | None = None,
    ) -> Array:
        """The feature [B, D], from the input of block `start`.

        `prompts` maps a block to tokens [B, L, D] that join the sequence before it, and stay. `prefixes` maps a
        block to [B, L, D] that only its attention sees: the first half as keys, and the second as values.
        """
        shape, prompts, prefixes = self.architecture, prompts or {}, prefixes or {}
        last = shape.depth - 1
        for block in sorted({*prompts, *prefixes, last}):
            tokens, start = self.advance(tokens, start, block), block
            if block in prompts:
                tokens = jnp.concatenate([tokens, prompts[block]], axis=1)
            if block in prefixes or block == last:
                class_token_only = block == last and shape.class_token
                tokens = self.apply_block(self.block(block), tokens, prefixes.get(block), class_token_only)
                start += 1
        normed = partial(LayerNorm(shape.epsilon).apply, {"params": self.final_norm})
        if shape.class_token:
            return jnp.asarray(normed(tokens[:, 0]))
        pooling = AttentionPooling(shape.heads, shape.mlp_width, shape.epsilon, self.dtype, shape.activation)
        return _apply(pooling, self.pooling, normed(tokens[:, : shape.tokens]))

    def encode(self, pixels: Array, stop: int, extra_tokens: Array | None = None) -> Array:
        """The input of block `stop`. `extra_tokens` [B, L, D] join the image's own before the first block."""
        tokens = self.embed(pixels)
        if extra_tokens is not None:
            tokens = jnp.concatenate([tokens, extra_tokens], axis=1)
        return self.advance(tokens, 0, stop)

    def prepared(self, dtype: str, unroll: bool, remat: bool) -> "Backbone":
        """The same network, with its matrices stored in `dtype` and its blocks laid out for the chosen execution."""

        def cast(path: Any, leaf: Array) -> Array:
            return leaf.astype(dtype) if path[-1].key == "kernel" else leaf

        embedding, blocks, pooling = jax.tree.map_with_path(cast, (self.embedding, self.blocks, self.pooling))
        if unroll:
            blocks = tuple(take(blocks, index) for index in range(self.architecture.depth))
        return Backbone(embedding, blocks, self.final_norm, self.architecture, dtype, remat, pooling)

    def block(self, index: int) -> PyTree:
        return self.blocks[index] if isinstance(self.blocks, tuple) else take(self.blocks, index)

    def apply_block(
        self, params: PyTree, tokens: Array, prefix: Array | None = None, class_token_only: bool = False
    ) -> Array:
        shape = self.architecture
        block = Block(shape.heads, shape.mlp_width, shape.epsilon, self.dtype, class_token_only, shape.activation)
        return (jax.checkpoint(_apply, static_argnums=0) if self.remat else _apply)(block, params, tokens, prefix)


@partial(jax.jit, static_argnums=0)  # Jitted so that a block is traced once, however often it is used.
def _apply(layer: Block | Embedding | AttentionPooling, params: PyTree, *inputs: Array | None) -> Array:
    with jax.default_matmul_precision("highest" if layer.dtype == "float32" else "default"):
        return jnp.asarray(layer.apply({"params": params}, *inputs))
