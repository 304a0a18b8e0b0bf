"""Reads a checkpoint's `config.json`: which family it is of, and the shape of its network."""

import re
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax.backbone.architecture import Architecture
from c2prompt_jax.base.errors import C2PromptError

_HALF = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_OPENAI = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
_TIMM_SIZES = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}
_ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_pytorch_tanh": "tanh_gelu", "gelu_new": "tanh_gelu"}


class _Defaults(NamedTuple):
    """What a family's config and preprocessor mean when they leave a field out."""

    patch: int
    epsilon: float
    pixels: tuple[tuple[float, ...], tuple[float, ...]]
    activation: str = "gelu"
    registers: int = 0


_FAMILIES = {
    "vit": _Defaults(16, 1e-12, _HALF),
    "vit_mae": _Defaults(16, 1e-12, _IMAGENET),
    "deit": _Defaults(16, 1e-12, _IMAGENET, registers=1),  # Its distillation token works as a register does.
    "dinov2": _Defaults(14, 1e-6, _IMAGENET),
    "dinov2_with_registers": _Defaults(16, 1e-6, _IMAGENET, registers=4),
    "clip": _Defaults(32, 1e-5, _OPENAI, "quick_gelu"),
    "siglip": _Defaults(16, 1e-6, _HALF, "gelu_pytorch_tanh"),
}


def describe(config: dict[str, Any], preprocessor: dict[str, Any], name: str) -> tuple[str, Architecture]:
    """The family, as `layouts.LAYOUTS` names it, and the architecture at the size that it was trained at."""
    timm_name = str(config.get("architecture"))
    if match := re.fullmatch(r"(?:vit|deit)_(tiny|small|base|large)_patch(\d+)_(\d+)", timm_name):
        return "timm", _timm_architecture(config, match[1], int(match[2]), int(match[3]))
    family = str(config.get("model_type", timm_name)).removesuffix("_vision_model")
    if family not in _FAMILIES:
        raise C2PromptError(
            f"backbone.name is {name!r}, a {family!r} model that cannot be loaded. Supported are Hugging Face's "
            f"{', '.join(_FAMILIES)}, and timm's {{vit,deit}}_{{tiny,small,base,large}}_patchP_SIZE."
        )
    defaults = _FAMILIES[family]
    config = (config.get("vision_config") or config) | (config.get("vision_config_dict") or {})
    activation = "SwiGLU" if config.get("use_swiglu_ffn") else config.get("hidden_act", defaults.activation)
    if activation not in _ACTIVATIONS:
        raise C2PromptError(
            f"backbone.name is {name!r}, whose MLP uses {activation}. Only forms of GELU are supported."
        )
    mean, std = preprocessor.get("image_mean", defaults.pixels[0]), preprocessor.get("image_std", defaults.pixels[1])
    if not preprocessor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    width = config.get("hidden_size", 768)
    is_dinov2 = family.startswith("dinov2")
    return family, Architecture(
        width=width,
        depth=config.get("num_hidden_layers", 12),
        heads=config.get("num_attention_heads", 12),
        mlp_width=int(width * config.get("mlp_ratio", 4)) if is_dinov2 else config.get("intermediate_size", 3072),
        patch=config.get("patch_size", defaults.patch),
        image_size=config.get("image_size", 224),
        epsilon=config.get("layer_norm_eps", defaults.epsilon),
        pixel_mean=tuple(np.broadcast_to(mean, 3).tolist()),
        pixel_std=tuple(np.broadcast_to(std, 3).tolist()),
        activation=_ACTIVATIONS[activation],
        class_token=family != "siglip",
        registers=config.get("num_register_tokens", defaults.registers) if defaults.registers else 0,
        input_norm=family == "clip",
    )


def _timm_architecture(config: dict[str, Any], size: str, patch: int, image_size: int) -> Architecture:
    width, depth, heads = _TIMM_SIZES[size]
    changes, pixels = config.get("model_args", {}), config.get("pretrained_cfg", {})
    width = changes.get("embed_dim", width)
    return Architecture(
        width=width,
        depth=changes.get("depth", depth),
        heads=changes.get("num_heads", heads),
        mlp_width=int(width * changes.get("mlp_ratio", 4)),
        patch=changes.get("patch_size", patch),
        image_size=changes.get("img_size", image_size),
        epsilon=1e-6,
        pixel_mean=tuple(pixels.get("mean", _HALF[0])),
        pixel_std=tuple(pixels.get("std", _HALF[1])),
    )
