"""What can be added to a block's weights: LoRA on its projections, and adapters beside its MLP."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from c2prompt_jax.backbone.architecture import PROJECTIONS, Architecture
from c2prompt_jax.base.arrays import Array, product_precision
from c2prompt_jax.base.errors import C2PromptError

Factors = Mapping[str, Array]  # "down" [in, r] and "up" [r, out]. An adapter may also have "down_bias" and "up_bias".


class Additions(NamedTuple):
    """One block's additions. Each has its scale already multiplied into "up" and "up_bias"."""

    lora: Mapping[str, tuple[Factors, ...]]  # By projection.
    adapters: tuple[Factors, ...]

    def add_lora(self, projection: str, inputs: Array, outputs: Array, dtype: Any) -> Array:
        """A projection's `outputs` [B, S, out] plus its LoRA of `inputs` [B, S, in], with products in `dtype`."""
        for factors in self.lora.get(projection, ()):
            outputs = outputs + _product(_product(inputs, factors["down"], dtype), factors["up"], dtype)
        return outputs

    def add_adapters(self, inputs: Array, outputs: Array, dtype: Any) -> Array:
        """`outputs` [B, S, D] plus every adapter of `inputs` [B, S, D], with products in `dtype`."""
        for adapter in self.adapters:
            narrow = jax.nn.relu(_product(inputs, adapter["down"], dtype) + adapter.get("down_bias", 0))
            if "mask" in adapter:  # The last block computes only each image's first token.
                images, _, rank = adapter["mask"].shape
                narrow *= adapter["mask"][:, : narrow.size // (images * rank)].reshape(narrow.shape)
            outputs = outputs + _product(narrow, adapter["up"], dtype) + adapter.get("up_bias", 0)
        return outputs


NO_ADDITIONS = Additions({}, ())


def _product(inputs: Array, factor: Array, dtype: Any) -> Array:
    return jnp.matmul(inputs.astype(dtype), factor.astype(dtype), precision=product_precision(dtype))


def plus_lora(
    additions: Mapping[int, Additions],
    factors: Mapping[int, Mapping[str, Factors]],
    scale: float | Array,
    shape: Architecture,
    layer_scales: Mapping[str, Array],
) -> dict[int, Additions]:
    """The additions of each block, with `factors` checked and joined to them."""
    joined = dict(additions)
    for block in shape.checked_blocks(factors):
        earlier = joined.get(block, NO_ADDITIONS)
        lora = dict(earlier.lora)
        for name, pair in factors[block].items():
            _check(f"The LoRA on {name!r} in block {block}", pair, *shape.projection_shape(name), biases=False)
            layer_scale = layer_scales[name][block] if name in layer_scales else 1
            lora[name] = (*lora.get(name, ()), _scaled(pair, scale * layer_scale))
        joined[block] = earlier._replace(lora=lora)
    return joined


def plus_adapters(
    additions: Mapping[int, Additions],
    adapters: Mapping[int, Factors],
    scale: float | Array,
    shape: Architecture,
    masks: Mapping[int, Array],
) -> dict[int, Additions]:
    """The additions of each block, with `adapters` checked and joined to them."""
    joined = dict(additions)
    for block in shape.checked_blocks(adapters):
        _check(f"The adapter in block {block}", adapters[block], shape.width, shape.width, biases=True)
        earlier = joined.get(block, NO_ADDITIONS)
        adapter = {**_scaled(adapters[block], scale), **({"mask": masks[block]} if block in masks else {})}
        joined[block] = earlier._replace(adapters=(*earlier.adapters, adapter))
    return joined


def _scaled(factors: Factors, scale: float | Array) -> Factors:
    return {name: array * scale if name in ("up", "up_bias") else array for name, array in factors.items()}


def _check(subject: str, factors: Factors, inputs: int, outputs: int, biases: bool) -> None:
    found = {name: getattr(array, "shape", ()) for name, array in factors.items()}
    rank = (found.get("down") or (0,))[-1]
    required = {"down": (inputs, rank), "up": (rank, outputs)}
    optional = {"down_bias": (rank,), "up_bias": (outputs,)} if biases else {}
    if not required.items() <= found.items() <= {**required, **optional}.items():
        may_have = f', and may have "down_bias" [r] and "up_bias" [{outputs}]' if biases else ""
        raise C2PromptError(
            f'{subject} has the shapes {found}. It needs "down" [{inputs}, r] and "up" [r, {outputs}]{may_have}.'
        )


def draw_lora(
    key: Array, blocks: Iterable[int], projections: Iterable[str], rank: int, shape: Architecture
) -> dict[int, dict[str, dict[str, Array]]]:
    """Each draw depends on its own block and projection only, so choosing further ones does not change it."""
    sizes = {name: shape.projection_shape(name) for name in projections}
    return {
        block: {name: _draw(key, block, PROJECTIONS.index(name), rank, *size) for name, size in sizes.items()}
        for block in shape.checked_blocks(blocks)
    }


def draw_adapters(key: Array, blocks: Iterable[int], rank: int, shape: Architecture) -> dict[int, dict[str, Array]]:
    """Their draws differ from those of any LoRA with the same key."""
    return {
        block: _draw(key, block, len(PROJECTIONS), rank, shape.width, shape.width)
        | {"down_bias": jnp.zeros(rank, jnp.float32), "up_bias": jnp.zeros(shape.width, jnp.float32)}
        for block in shape.checked_blocks(blocks)
    }


def _draw(key: Array, block: int, place: int, rank: int, inputs: int, outputs: int) -> dict[str, Array]:
    if rank < 1:
        raise C2PromptError(f"The rank is {rank}. Use 1 or more.")
    key = jax.random.fold_in(jax.random.fold_in(key, block), place)
    bound = inputs**-0.5  # What PyTorch's Kaiming-uniform with a = √5 comes to.
    return {
        "down": jax.random.uniform(key, (inputs, rank), jnp.float32, -bound, bound),
        "up": jnp.zeros((rank, outputs), jnp.float32),
    }
