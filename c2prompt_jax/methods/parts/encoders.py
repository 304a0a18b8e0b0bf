"""Encoders: the ways in which trained parameters and the backbone give an image's feature.

An encoder holds only its sizes. Parameters that belong to blocks are stacked over them, [E, ...].
"""

from abc import ABC, abstractmethod
from dataclasses import field
from typing import TYPE_CHECKING, Annotated, Literal

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import STATIC, Array, PyTree, pytree, take
from c2prompt_jax.base.schema import Constraint
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.objective import Batch

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

QKV = "qkv"  # Queries, keys and values as one projection, whose factor "down" they share.
_PARTS_OF_QKV = ("query", "key", "value")

Projection = Literal["query", "key", "value", "output", "expand", "contract"]
Projections = Annotated[tuple[Projection, ...], Constraint(bool, "at least one projection")]


@pytree
class Encoder(ABC):
    blocks: tuple[int, ...] = field(metadata=STATIC)  # Those that it adapts.

    @property
    def first_block(self) -> int:
        return min(self.blocks, default=0)

    @property
    def reads_pixels(self) -> bool:
        """Whether its `inputs` are pixels, and not the input of its first block."""
        return False

    @abstractmethod
    def init(self, federation: Federation, *position: int) -> PyTree:
        """Its starting parameters. Another `position` gives another draw."""

    @abstractmethod
    def features(self, backbone: "Backbone", params: PyTree, inputs: Array, query: Array | None) -> Array:
        """[B, D]"""

    def of_batch(self, backbone: "Backbone", params: PyTree, batch: Batch) -> Array:
        return self.features(backbone, params, batch.pixels if self.reads_pixels else batch.hidden, batch.query)

    def in_training(self, backbone: "Backbone", params: PyTree, batch: Batch) -> Array:
        """As `of_batch`, with any dropout."""
        return self.of_batch(backbone, params, batch)

    def of_pixels(self, backbone: "Backbone", params: PyTree, pixels: Array, query: Array | None = None) -> Array:
        inputs = pixels if self.reads_pixels else backbone.encode(pixels, self.first_block)
        return self.features(backbone, params, inputs, query)

    def _by_block(self, stacked: PyTree) -> dict[int, PyTree]:
        return {block: take(stacked, index) for index, block in enumerate(self.blocks)}


@pytree
class FrozenFeature(Encoder):
    """It trains nothing."""

    def init(self, federation: Federation, *position: int) -> PyTree:
        return {}

    def features(self, backbone: "Backbone", params: PyTree, inputs: Array, query: Array | None) -> Array:
        assert query is not None
        return query

    def of_pixels(self, backbone: "Backbone", params: PyTree, pixels: Array, query: Array | None = None) -> Array:
        return self.features(backbone, params, pixels, query)


@pytree
class TunedWeights(Encoder):
    """The backbone's own weights from the first block on. From block 0, the embedding is among them."""

    @property
    def reads_pixels(self) -> bool:
        return self.first_block == 0

    def init(self, federation: Federation, *position: int) -> PyTree:
        return federation.backbone.weights(self.first_block)

    def features(self, backbone: "Backbone", params: PyTree, inputs: Array, query: Array | None) -> Array:
        tuned = backbone.with_weights(params)
        return tuned.finish(tuned.embed(inputs) if self.reads_pixels else inputs, self.first_block)


@pytree
class Prefix(Encoder):
    """One prefix [E, L, D] for all images, which starts as U(0, 1)."""

    length: int = field(metadata=STATIC)

    def init(self, federation: Federation, *position: int) -> Array:
        federation.check_blocks("method.blocks", self.blocks)
        shape = len(self.blocks), self.length, federation.width
        return jax.random.uniform(federation.key("prefix", *position), shape)

    def features(self, backbone: "Backbone", params: Array, inputs: Array, query: Array | None) -> Array:
        prefixes = self._by_block(params[:, None].repeat(len(inputs), axis=1))
        return backbone.finish(inputs, self.first_block, prefixes=prefixes)


@pytree
class Lora(Encoder):
    """{projection: {"down": [E, in, r], "up": [E, r, out]}}, where "up" starts as zero."""

    projections: tuple[str, ...] = field(metadata=STATIC)
    rank: int = field(metadata=STATIC)

    def init(self, federation: Federation, *position: int) -> PyTree:
        def draw(name: str) -> PyTree:
            key, single = federation.key("lora", *position), "query" if name == QKV else name
            factors = _stacked(federation.backbone.initial_lora(key, self.blocks, [single], self.rank))[single]
            return factors | {"up": jnp.tile(factors["up"], 3 if name == QKV else 1)}

        return {name: draw(name) for name in self.projections}

    def added_to(self, backbone: "Backbone", params: PyTree) -> "Backbone":
        factors = {name: pair for name, pair in params.items() if name != QKV}
        if QKV in params:
            ups = zip(_PARTS_OF_QKV, jnp.split(params[QKV]["up"], 3, axis=-1), strict=True)
            factors |= {name: params[QKV] | {"up": up} for name, up in ups}
        return backbone.with_lora(self._by_block(factors))

    def features(self, backbone: "Backbone", params: PyTree, inputs: Array, query: Array | None) -> Array:
        return self.added_to(backbone, params).finish(inputs, self.first_block)

    def init_each_phase(self, federation: Federation) -> PyTree:
        """[J, ...]"""
        return _stacked({phase: self.init(federation, phase) for phase in range(federation.phases)})

    @staticmethod
    def summed(several: PyTree) -> PyTree:
        """One LoRA, of rank J·r, that adds as much as several [J, ...] do together."""
        axes = {"down": -1, "up": -2}
        return jax.tree.map_with_path(lambda path, leaf: jnp.concatenate(leaf, axes[path[-1].key]), several)


@pytree
class Adapters(Encoder):
    """A bottleneck beside the MLP of each block, with dropout after its ReLU."""

    rank: int = field(metadata=STATIC)
    scale: float = field(metadata=STATIC)
    dropout: float = field(metadata=STATIC)

    def init(self, federation: Federation, *position: int) -> PyTree:
        key = federation.key("adapters", *position)
        return _stacked(federation.backbone.initial_adapters(key, self.blocks, self.rank))

    def features(self, backbone: "Backbone", params: PyTree, inputs: Array, query: Array | None) -> Array:
        return backbone.with_adapters(self._by_block(params), self.scale).finish(inputs, self.first_block)

    def in_training(self, backbone: "Backbone", params: PyTree, batch: Batch) -> Array:
        def draw(key: Array) -> Array:
            shape = len(self.blocks), batch.hidden.shape[1], self.rank
            return jax.random.bernoulli(key, 1 - self.dropout, shape) / (1 - self.dropout)

        masks = self._by_block(jax.vmap(draw, out_axes=1)(batch.keys)) if self.dropout else None
        return backbone.with_adapters(self._by_block(params), self.scale, masks).finish(batch.hidden, self.first_block)


def blocks_from(first_block: int, federation: Federation) -> tuple[int, ...]:
    federation.check_blocks("method.first_block", (first_block,))
    return tuple(range(first_block, federation.depth))


def _stacked(numbered: dict[int, PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *numbered.values())
