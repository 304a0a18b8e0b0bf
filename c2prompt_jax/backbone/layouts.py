"""Where each family of checkpoints keeps its tensors, and their strict conversion to our parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np

from c2prompt_jax.backbone.architecture import Architecture
from c2prompt_jax.backbone.positions import resize_positions
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.errors import C2PromptError


@dataclass(frozen=True)
class Layout:
    class_token: str | None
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
    prefix: str = ""  # What a model with a classifier or a text tower puts before the other names.
    registers: str | None = None
    positioned_registers: bool = False  # Whether `positions` has rows for them.
    input_norm: str | None = None
    pooling: str | None = None
    patch_bias: bool = True
    batch_axes: bool = True  # Whether the class token is [1, 1, D] and the positions are [1, S, D].
    antialias: bool = False  # When positions are resized.


_VIT = Layout(
    class_token="embeddings.cls_token",
    positions="embeddings.position_embeddings",
    patches="embeddings.patch_embeddings.projection",
    final_norm="layernorm",
    block="encoder.layer",
    norms=("layernorm_before", "layernorm_after"),
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    output="attention.output.dense",
    mlp=("intermediate.dense", "output.dense"),
    layer_scales=None,
    unused=r"(\w*classifier|pooler\.dense)\.(weight|bias)|embeddings\.mask_token|decoder\..*",
    prefix="vit.",
)
_DINOV2 = replace(
    _VIT,
    norms=("norm1", "norm2"),
    mlp=("mlp.fc1", "mlp.fc2"),
    layer_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    prefix="dinov2.",
)
_VISION_TOWER = Layout(
    class_token=None,
    positions="embeddings.position_embedding.weight",
    patches="embeddings.patch_embedding",
    final_norm="post_layernorm",
    block="encoder.layers",
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp=("mlp.fc1", "mlp.fc2"),
    layer_scales=None,
    unused=r"(text_model|text_projection|visual_projection|classifier)\..*|logit_(scale|bias)|embeddings\.position_ids",
    prefix="vision_model.",
    batch_axes=False,
)

LAYOUTS = {
    "vit": _VIT,
    "vit_mae": _VIT,
    "deit": replace(_VIT, prefix="deit.", registers="embeddings.distillation_token", positioned_registers=True),
    "dinov2": _DINOV2,
    "dinov2_with_registers": replace(
        _DINOV2, prefix="dinov2_with_registers.", registers="embeddings.register_tokens", antialias=True
    ),
    "clip": replace(
        _VISION_TOWER, class_token="embeddings.class_embedding", input_norm="pre_layrnorm", patch_bias=False
    ),
    "siglip": replace(_VISION_TOWER, pooling="head"),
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
        antialias=True,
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
    reader, width = _Tensors(tensors, layout), shape.width
    embedding = _read_embedding(reader, layout, shape, trained_size // shape.patch)
    stems = [f"{layout.block}.{index}." for index in range(shape.depth)]
    scales = [_read_layer_scales(reader, layout, shape, stem) for stem in stems]
    blocks = [_read_block(reader, layout, shape, stem, own) for stem, own in zip(stems, scales, strict=True)]
    final_norm = reader.norm(layout.final_norm, width)
    pooling = layout.pooling and _read_pooling(reader, shape, f"{layout.pooling}.")
    if problems := reader.problems():
        more = f"; and {len(problems) - 10} more" if len(problems) > 10 else ""
        raise C2PromptError(f"The weights of {source} do not fit its config.json: {'; '.join(problems[:10])}{more}.")
    stacked, layer_scales = (jax.tree.map(lambda *leaves: np.stack(leaves), *parts) for parts in (blocks, scales))
    return Backbone(embedding, stacked, final_norm, shape, pooling=pooling, layer_scales=layer_scales)


def _read_embedding(reader: _Tensors, layout: Layout, shape: Architecture, trained_side: int) -> PyTree:
    width, patch, batch = shape.width, shape.patch, (1,) * layout.batch_axes
    filters = reader.take(f"{layout.patches}.weight", width, 3, patch, patch)
    bias = reader.take(f"{layout.patches}.bias", width) if layout.patch_bias else np.zeros(width, np.float32)
    leading = shape.class_token + shape.registers * layout.positioned_registers
    positions = reader.take(layout.positions, *batch, leading + trained_side**2, width).reshape(-1, width)
    of_patches = resize_positions(positions[leading:], shape.image_size // patch, layout.antialias)
    unpositioned = np.zeros((shape.leading_tokens - leading, width), np.float32)
    embedding = {
        "patches": {"kernel": filters.transpose(2, 3, 1, 0).reshape(-1, width), "bias": bias},
        "positions": np.concatenate([positions[:leading], unpositioned, of_patches]),
    }
    if layout.class_token:
        embedding["class_token"] = reader.take(layout.class_token, *batch, *batch, width).reshape(width)
    if layout.registers:
        embedding["registers"] = reader.take(layout.registers, 1, shape.registers, width)[0]
    if layout.input_norm:
        embedding["norm"] = reader.norm(layout.input_norm, width)
    return embedding


def _read_pooling(reader: _Tensors, shape: Architecture, stem: str) -> PyTree:
    width = shape.width
    fused = {
        "kernel": reader.take(f"{stem}attention.in_proj_weight", 3 * width, width).T,
        "bias": reader.take(f"{stem}attention.in_proj_bias", 3 * width),
    }
    return _split_qkv(fused, width) | {
        "probe": reader.take(f"{stem}probe", 1, 1, width)[0, 0],
        "output": reader.dense(f"{stem}attention.out_proj", width, width),
        "mlp_norm": reader.norm(f"{stem}layernorm", width),
        "expand": reader.dense(f"{stem}mlp.fc1", width, shape.mlp_width),
        "contract": reader.dense(f"{stem}mlp.fc2", shape.mlp_width, width),
    }


def _split_qkv(fused: PyTree, width: int) -> dict[str, PyTree]:
    return {
        name: {part: leaf[..., index * width : (index + 1) * width] for part, leaf in fused.items()}
        for index, name in enumerate(("query", "key", "value"))
    }


def _read_layer_scales(reader: _Tensors, layout: Layout, shape: Architecture, stem: str) -> dict[str, np.ndarray]:
    names = zip(("output", "contract"), layout.layer_scales or (), strict=False)
    return {projection: reader.take(stem + name, shape.width) for projection, name in names}


def _read_block(
    reader: _Tensors, layout: Layout, shape: Architecture, stem: str, layer_scales: Mapping[str, np.ndarray]
) -> PyTree:
    width = shape.width
    projections = [reader.dense(stem + name, width, 3 * width // len(layout.qkv)) for name in layout.qkv]
    fused = jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=-1), *projections)
    block = _split_qkv(fused, width) | {
        "attention_norm": reader.norm(stem + layout.norms[0], width),
        "output": reader.dense(stem + layout.output, width, width),
        "mlp_norm": reader.norm(stem + layout.norms[1], width),
        "expand": reader.dense(stem + layout.mlp[0], width, shape.mlp_width),
        "contract": reader.dense(stem + layout.mlp[1], shape.mlp_width, width),
    }
    # A layer scale folds into the layer before it, so that every family has the same block.
    for name, scale in layer_scales.items():
        block[name] = {part: leaf * scale for part, leaf in block[name].items()}
    return block
