"""Where each family of checkpoints keeps its tensors, and their strict conversion to our parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from c2prompt_jax.arrays import PyTree
from c2prompt_jax.backbone.positions import resize_positions
from c2prompt_jax.backbone.vit import Architecture, Backbone
from c2prompt_jax.errors import C2PromptError


@dataclass(frozen=True)
class Layout:
    class_token: str
    positions: str
    patches: str
    final_norm: str
    block: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # Three layers, or one that fuses them.
    output: str
    mlp: tuple[str, str]
    layer_scales: tuple[str, str] | None
    unused: str  # Matches what a feature extractor has no use for.
    prefix: str = ""  # What a model with a classifier puts before the other names.


_HUGGING_FACE = {
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "patches": "embeddings.patch_embeddings.projection",
    "final_norm": "layernorm",
    "block": "encoder.layer",
    "output": "attention.output.dense",
    "unused": r"(classifier|pooler\.dense)\.(weight|bias)|embeddings\.mask_token",
}
_SEPARATE_QKV = ("attention.attention.query", "attention.attention.key", "attention.attention.value")

LAYOUTS = {
    "vit": Layout(
        norms=("layernorm_before", "layernorm_after"),
        qkv=_SEPARATE_QKV,
        mlp=("intermediate.dense", "output.dense"),
        layer_scales=None,
        prefix="vit.",
        **_HUGGING_FACE,
    ),
    "dinov2": Layout(
        norms=("norm1", "norm2"),
        qkv=_SEPARATE_QKV,
        mlp=("mlp.fc1", "mlp.fc2"),
        layer_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
        prefix="dinov2.",
        **_HUGGING_FACE,
    ),
    "timm": Layout(
        class_token="cls_token",
        positions="pos_embed",
        patches="patch_embed.proj",
        final_norm="norm",
        block="blocks",
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        output="attn.proj",
        mlp=("mlp.fc1", "mlp.fc2"),
        layer_scales=None,
        unused=r"head\.(weight|bias)",
    ),
}


class _Tensors:
    """Hands out each tensor once, and collects whatever is missing or misshapen."""

    def __init__(self, tensors: Mapping[str, np.ndarray], layout: Layout) -> None:
        self._prefix = layout.prefix if any(name.startswith(layout.prefix) for name in tensors) else ""
        self._left = {
            name: tensor
            for name, tensor in tensors.items()
            if not re.fullmatch(layout.unused, name.removeprefix(self._prefix))
        }
        self._problems: list[str] = []

    def take(self, name: str, *shape: int) -> np.ndarray:
        name = self._prefix + name
        tensor = self._left.pop(name, None)
        if tensor is None:
            self._problems.append(f"{name} is missing")
        elif tensor.shape != shape:
            self._problems.append(f"{name} has shape {tensor.shape}, not {shape}")
        else:
            return np.asarray(tensor, np.float32)
        return np.zeros(shape, np.float32)

    def norm(self, name: str, width: int) -> PyTree:
        return {"scale": self.take(f"{name}.weight", width), "bias": self.take(f"{name}.bias", width)}

    def dense(self, name: str, inputs: int, outputs: int) -> PyTree:
        return {"kernel": self.take(f"{name}.weight", outputs, inputs).T, "bias": self.take(f"{name}.bias", outputs)}

    def problems(self) -> list[str]:
        return self._problems + [f"{name} is spare" for name in self._left]


def convert(
    tensors: Mapping[str, np.ndarray], layout: Layout, shape: Architecture, trained_size: int, source: str
) -> Backbone:
    """Builds the backbone from a checkpoint trained at `trained_size` pixels, or names every tensor that is wrong."""
    reader, width, patch = _Tensors(tensors, layout), shape.width, shape.patch
    filters = reader.take(f"{layout.patches}.weight", width, 3, patch, patch)
    positions = reader.take(layout.positions, 1, 1 + (trained_size // patch) ** 2, width)[0]
    embedding = {
        "patches": {
            "kernel": filters.transpose(2, 3, 1, 0).reshape(-1, width),
            "bias": reader.take(f"{layout.patches}.bias", width),
        },
        "class_token": reader.take(layout.class_token, 1, 1, width)[0, 0],
        "positions": resize_positions(positions, shape.image_size // patch),
    }
    blocks = [_read_block(reader, layout, shape, f"{layout.block}.{index}.") for index in range(shape.depth)]
    final_norm = reader.norm(layout.final_norm, width)
    if problems := reader.problems():
        more = f"; and {len(problems) - 10} more" if len(problems) > 10 else ""
        raise C2PromptError(f"The weights of {source} do not fit its config.json: {'; '.join(problems[:10])}{more}.")
    return Backbone(embedding, jax.tree.map(lambda *leaves: np.stack(leaves), *blocks), final_norm, shape)


def _read_block(reader: _Tensors, layout: Layout, shape: Architecture, stem: str) -> PyTree:
    width = shape.width
    projections = [reader.dense(stem + name, width, 3 * width // len(layout.qkv)) for name in layout.qkv]
    fused = jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=-1), *projections)
    block = {
        "attention_norm": reader.norm(stem + layout.norms[0], width),
        "output": reader.dense(stem + layout.output, width, width),
        "mlp_norm": reader.norm(stem + layout.norms[1], width),
        "expand": reader.dense(stem + layout.mlp[0], width, shape.mlp_width),
        "contract": reader.dense(stem + layout.mlp[1], shape.mlp_width, width),
    }
    for index, name in enumerate(("query", "key", "value")):
        block[name] = {part: leaf[..., index * width : (index + 1) * width] for part, leaf in fused.items()}
    # The weights never change, so a layer scale folds into the layer before it.
    for name, scale_name in zip(("output", "contract"), layout.layer_scales or (), strict=False):
        scale = reader.take(stem + scale_name, width)
        block[name] = {part: leaf * scale for part, leaf in block[name].items()}
    return block
