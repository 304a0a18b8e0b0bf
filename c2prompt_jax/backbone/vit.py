"""The frozen ViT as a pytree, cut so that passes can share the blocks that no prompt reaches."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import struct

from c2prompt_jax.backbone.additions import (
    NO_ADDITIONS,
    Additions,
    Factors,
    draw_adapters,
    draw_lora,
    plus_adapters,
    plus_lora,
)
from c2prompt_jax.backbone.architecture import Architecture
from c2prompt_jax.backbone.attention import PLAIN, Kernel
from c2prompt_jax.backbone.layers import AttentionPooling, Block, Embedding, LayerNorm
from c2prompt_jax.backbone.weights import (
    check_replacements,
    in_precision,
    join_stacks,
    stack_blocks,
    stack_length,
    unstack_blocks,
)
from c2prompt_jax.base.arrays import Array, PyTree, product_precision, take
from c2prompt_jax.base.errors import C2PromptError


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
    # Ever shorter stacks that replace the last of stacked `blocks`. Joining them would copy the rest for each client.
    replacements: tuple[PyTree, ...] = ()
    additions: Mapping[int, Additions] = struct.field(default_factory=dict)
    attention: Kernel = struct.field(pytree_node=False, default=PLAIN)
    cpu_products: bool = struct.field(pytree_node=False, default=False)  # Whether blocks use `products.cpu_product`.
    visible: Array | None = None  # [n] which of a sequence's first n tokens may be attended to, if some are padding.
    # [depth, D] by projection. `blocks` has them multiplied in already, and LoRA on those projections needs them too.
    layer_scales: Mapping[str, Array] = struct.field(default_factory=dict)

    def embed(self, pixels: Array) -> Array:
        """Pixels [B, H, W, 3] in [0, 1] to the first block's input [B, S, D]."""
        shape = self.architecture
        normalised = (pixels - jnp.array(shape.pixel_mean)) / jnp.array(shape.pixel_std)
        norm_epsilon = shape.epsilon if shape.input_norm else None
        layer = Embedding(shape.patch, shape.width, self.dtype, shape.class_token, shape.registers, norm_epsilon)
        return _apply(layer, self.embedding, normalised)

    def advance(self, tokens: Array, start: int, stop: int) -> Array:
        """Runs blocks `start` to `stop - 1` over tokens [B, S, D]."""
        for first, end in self._spans(start, stop):
            if isinstance(self.blocks, tuple) or end - first < 2:
                for index in range(first, end):
                    tokens = self.run_block(index, tokens)
            else:
                stack = self._stack(first, end)
                tokens = jax.lax.scan(lambda tokens, block: (self.apply_block(block, tokens), None), tokens, stack)[0]
        return tokens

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
                tokens = self.run_block(block, tokens, prefixes.get(block), class_token_only)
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

    def layer_inputs(
        self, hidden: Array, start: int, blocks: Iterable[int], projections: Iterable[str]
    ) -> dict[int, dict[str, Array]]:
        """{block: {projection: float32 [B, S, in]}}: what those projections read, for every token.

        The pass begins with `hidden` [B, S, D], the input of block `start`, and ends at the last of `blocks`.
        """
        shape, names = self.architecture, list(projections)
        shape.checked_blocks([start])
        for name in names:
            shape.projection_shape(name)
        inputs = {}
        for block in shape.checked_blocks(blocks):
            if block < start:
                raise C2PromptError(
                    f"A pass from block {start} skips block {block}. Choose from {start} to {shape.depth - 1}."
                )
            hidden, start = self.advance(hidden, start, block), block + 1
            record = jax.checkpoint(_record, static_argnums=0) if self.remat else _record
            additions = self.additions.get(block, NO_ADDITIONS)
            hidden, read = record(self._layer(), self.block(block), hidden, additions, self.visible)
            inputs[block] = {name: read[name].astype(jnp.float32).reshape(*hidden.shape[:2], -1) for name in names}
        return inputs

    def weights(self, first_block: int = 0) -> dict[str, PyTree]:
        """The float32 weights: "embedding", "blocks" [depth, ...], "final_norm" and any "pooling".

        With `first_block` above 0 there is no "embedding", and "blocks" is [depth - first_block, ...]. LoRA and
        adapters are not included. A backbone prepared in bfloat16 gives its matrices as it has rounded them.
        """
        self.architecture.checked_blocks([first_block])
        parts = {"embedding": self.embedding} if first_block == 0 else {}
        parts |= {"blocks": self._stack(first_block, self.architecture.depth), "final_norm": self.final_norm}
        parts |= {"pooling": self.pooling} if self.pooling else {}
        return dict(in_precision(parts, "float32"))

    def with_weights(self, weights: Mapping[str, PyTree]) -> "Backbone":
        """This backbone with any parts of `weights()` replaced. "blocks" [n, ...] replaces the last n blocks."""
        depth = self.architecture.depth
        check_replacements(weights, jax.eval_shape(Backbone.weights, self), depth)
        parts = in_precision(dict(weights), self.dtype)
        if "blocks" in parts:
            count = stack_length(stack := parts.pop("blocks"))
            if isinstance(self.blocks, tuple):
                parts["blocks"] = self.blocks[: depth - count] + unstack_blocks(stack)
            else:
                longer = [older for older in (self.blocks, *self.replacements) if stack_length(older) > count]
                stacks = (*longer, stack)
                parts |= {"blocks": stacks[0], "replacements": stacks[1:]}
        return replace(self, **parts)

    def with_lora(self, factors: Mapping[int, Mapping[str, Factors]], scale: float | Array = 1.0) -> "Backbone":
        """This backbone with `scale * (x @ down) @ up` added to projections' outputs, besides any earlier LoRA.

        `factors` is {block: {projection: {"down": [in, r], "up": [r, out]}}}. The projections are "query", "key",
        "value" and "output" in attention, and "expand" and "contract" in the MLP. Any layer scale applies to the sum.
        """
        return replace(self, additions=plus_lora(self.additions, factors, scale, self.architecture, self.layer_scales))

    def with_adapters(
        self, adapters: Mapping[int, Factors], scale: float | Array = 1.0, masks: Mapping[int, Array] | None = None
    ) -> "Backbone":
        """This backbone with `scale * (relu(x @ down + down_bias) @ up + up_bias)` added to blocks' outputs.

        `adapters` is {block: {"down": [D, r], "up": [r, D]}}, with "down_bias" [r] and "up_bias" [D] if wanted.
        x is the residual stream after attention, before the MLP's norm. Earlier adapters stay.
        For dropout, `masks` maps a block to factors [B, S, r] on the result of the ReLU.
        """
        return replace(self, additions=plus_adapters(self.additions, adapters, scale, self.architecture, masks or {}))

    def initial_lora(
        self, key: Array, blocks: Iterable[int], projections: Iterable[str], rank: int
    ) -> dict[int, dict[str, dict[str, Array]]]:
        """Factors for `with_lora`: "down" [in, rank] is uniform within ±1/√in, and "up" [rank, out] is zero."""
        return draw_lora(key, blocks, projections, rank, self.architecture)

    def initial_adapters(self, key: Array, blocks: Iterable[int], rank: int) -> dict[int, dict[str, Array]]:
        """For `with_adapters`: "down" [D, rank] is uniform within ±1/√D; "up" [rank, D] and both biases are zero."""
        return draw_adapters(key, blocks, rank, self.architecture)

    def prepared(
        self, dtype: str, unroll: bool, remat: bool, attention: Kernel = PLAIN, cpu_products: bool = False
    ) -> "Backbone":
        """The same network, with its matrices stored in `dtype` and its blocks laid out for the chosen execution."""
        parts = in_precision(self.weights(), dtype)
        if unroll:
            parts["blocks"] = tuple(take(parts["blocks"], index) for index in range(self.architecture.depth))
        kernels: PyTree = {"attention": attention, "cpu_products": cpu_products}
        return replace(self, **parts, **kernels, dtype=dtype, remat=remat, replacements=())

    def block(self, index: int) -> PyTree:
        """One block's weights, without its additions."""
        if isinstance(self.blocks, tuple):
            return self.blocks[index]
        stack, offset = self._stack_with(index)
        return take(stack, index - offset)

    def run_block(
        self, index: int, tokens: Array, prefix: Array | None = None, class_token_only: bool = False
    ) -> Array:
        """Runs one block, with its additions, over tokens [B, S, D]."""
        additions = self.additions.get(index, NO_ADDITIONS)
        return self.apply_block(self.block(index), tokens, prefix, class_token_only, additions)

    def apply_block(
        self,
        params: PyTree,
        tokens: Array,
        prefix: Array | None = None,
        class_token_only: bool = False,
        additions: Additions = NO_ADDITIONS,
    ) -> Array:
        """Runs a block that has the weights `params` over tokens [B, S, D]."""
        apply = jax.checkpoint(_apply, static_argnums=0) if self.remat else _apply
        return apply(self._layer(class_token_only), params, tokens, prefix, additions, self.visible)

    def _layer(self, class_token_only: bool = False) -> Block:
        shape = self.architecture
        sizes = shape.heads, shape.mlp_width, shape.epsilon
        return Block(*sizes, self.dtype, class_token_only, shape.activation, self.attention, self.cpu_products)

    def _spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Cuts the blocks into spans that can each be one scan: from one stack, and with no additions if several."""
        cuts = {start, stop, *self.additions, *(block + 1 for block in self.additions), *self._replaced_from()}
        return list(pairwise(sorted(cut for cut in cuts if start <= cut <= stop)))

    def _replaced_from(self) -> list[int]:
        return [self.architecture.depth - stack_length(stack) for stack in self.replacements]

    def _stack_with(self, index: int) -> tuple[PyTree, int]:
        """The stack that supplies block `index`, and the number of that stack's first block."""
        for stack, offset in zip(self.replacements[::-1], self._replaced_from()[::-1], strict=True):
            if offset <= index:
                return stack, offset
        return self.blocks, 0

    def _stack(self, start: int, stop: int) -> PyTree:
        """The weights of blocks `start` to `stop - 1`, stacked."""
        if isinstance(self.blocks, tuple):
            return stack_blocks(self.blocks[start:stop])
        pieces = []
        for first, end in pairwise([start, *(cut for cut in self._replaced_from() if start < cut < stop), stop]):
            stack, offset = self._stack_with(first)
            pieces.append(take(stack, slice(first - offset, end - offset)))
        return join_stacks(pieces)


@partial(jax.jit, static_argnums=0)  # Jitted so that a block is traced once, however often it is used.
def _apply(layer: Block | Embedding | AttentionPooling, params: PyTree, *inputs: Array | Additions | None) -> Array:
    with jax.default_matmul_precision(product_precision(layer.dtype)):
        return jnp.asarray(layer.apply({"params": params}, *inputs))


@partial(jax.jit, static_argnums=0)
def _record(
    block: Block, params: PyTree, tokens: Array, additions: Additions, visible: Array | None
) -> tuple[Array, dict[str, Array]]:
    """The block's output, and the input of each of its projections."""
    with jax.default_matmul_precision(product_precision(block.dtype)):
        output, recorded = block.apply({"params": params}, tokens, None, additions, visible, mutable="inputs")
    return output, {name: layer["read"] for name, layer in recorded["inputs"].items()}
