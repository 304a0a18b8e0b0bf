"""Where in an image the prompts attend."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from c2prompt_jax.backbone.additions import NO_ADDITIONS, Factors
from c2prompt_jax.backbone.layers import LayerNorm
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.base.arrays import Array, PyTree, einsum


@dataclass
class AttentionRecorder:
    """Stands in for a backbone in a model's forward pass, and keeps a map [B, patches] of each prompted block.

    Its `with_` methods give recorders that append to the same `maps`.
    """

    backbone: Backbone
    maps: list[Array] = field(default_factory=list)

    def __getattr__(self, name: str) -> object:
        return getattr(self.backbone, name)

    def with_weights(self, weights: Mapping[str, PyTree]) -> "AttentionRecorder":
        return AttentionRecorder(self.backbone.with_weights(weights), self.maps)

    def with_lora(
        self, factors: Mapping[int, Mapping[str, Factors]], scale: float | Array = 1.0
    ) -> "AttentionRecorder":
        return AttentionRecorder(self.backbone.with_lora(factors, scale), self.maps)

    def with_adapters(
        self, adapters: Mapping[int, Factors], scale: float | Array = 1.0, masks: Mapping[int, Array] | None = None
    ) -> "AttentionRecorder":
        return AttentionRecorder(self.backbone.with_adapters(adapters, scale, masks), self.maps)

    def finish(
        self,
        tokens: Array,
        start: int,
        prompts: Mapping[int, Array] | None = None,
        prefixes: Mapping[int, Array] | None = None,
    ) -> Array:
        feature = self.backbone.finish(tokens, start, prompts, prefixes)
        prompts, prefixes, image_end = prompts or {}, prefixes or {}, self.backbone.architecture.tokens
        patches = slice(self.backbone.architecture.leading_tokens, image_end)
        for block in sorted({*prompts, *prefixes}):
            tokens, prefix = self.backbone.advance(tokens, start, block), prefixes.get(block)
            if block in prompts:
                tokens = jnp.concatenate([tokens, prompts[block]], axis=1)
            attention = self._attention(block, tokens, prefix)
            if prefix is None:
                self.maps.append(attention[:, image_end:, patches].mean(1))
            else:  # A prefix has no queries, so its map is the attention that it receives.
                self.maps.append(attention[:, patches, : prefix.shape[1] // 2].sum(2))
            tokens, start = self.backbone.run_block(block, tokens, prefix), block + 1
        return feature

    def _attention(self, block: int, tokens: Array, prefix: Array | None) -> Array:
        """[B, S, any prefix's keys and then S], averaged over heads."""
        params, shape = self.backbone.block(block), self.backbone.architecture
        normed = jnp.asarray(LayerNorm(shape.epsilon).apply({"params": params["attention_norm"]}, tokens))
        additions = self.backbone.additions.get(block, NO_ADDITIONS)

        def project(name: str) -> Array:
            outputs = einsum("bsd,de->bse", normed, params[name]["kernel"]) + params[name]["bias"]
            return additions.add_lora(name, normed, outputs, "float32")

        queries, keys = project("query"), project("key")
        if prefix is not None:
            keys = jnp.concatenate([prefix[:, : prefix.shape[1] // 2], keys], axis=1)
        queries, keys = (array.reshape(*array.shape[:2], shape.heads, -1) for array in (queries, keys))
        return jax.nn.softmax(einsum("bqhd,bshd->bhqs", queries, keys) * keys.shape[-1] ** -0.5).mean(1)
