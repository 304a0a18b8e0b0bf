"""Finds a backbone by Hub name or folder, and reads it. Only JSON and safetensors are opened, so no code runs."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from c2prompt_jax.backbone import random
from c2prompt_jax.backbone.layouts import LAYOUTS, convert
from c2prompt_jax.backbone.vit import Architecture, Backbone
from c2prompt_jax.errors import C2PromptError, unknown
from c2prompt_jax.settings import BackboneSettings

_TIMM_SIZES = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}
_HALF = (0.5, 0.5, 0.5)
_CHOICES = "Give a Hub name, a folder with config.json and model.safetensors, random:tiny or random:vit_b16."
_DEFAULT_PIXELS = {"dinov2": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}


@dataclass(frozen=True)
class Weights:
    backbone: Backbone
    fingerprint: str
    revision: str | None = None  # The Hub commit, for weights that came from there.
    folder: str | None = None  # The absolute path, for weights that were given as a folder.


def load_weights(settings: BackboneSettings, revision: str | None = None) -> Weights:
    """Loads `settings.name`: a folder, a Hub name, `random:tiny` or `random:vit_b16`."""
    name = settings.name
    if name.startswith("random:"):
        if name not in random.NAMES:
            raise unknown("backbone.name", name, random.NAMES)
        shape = _with_overrides(random.random_architecture(name, settings.image_size), settings)
        return Weights(random.random_backbone(shape), name)

    folder = Path(name).expanduser()
    on_hub = not folder.exists()
    if on_hub:
        folder = _download(name, revision)
    family, trained = _read_architecture(folder, name)
    shape = _with_overrides(trained, settings)
    tensors = _read_tensors(folder, name)
    backbone = convert(tensors, LAYOUTS[family], shape, trained.image_size, name)
    digest = hashlib.sha256(json.dumps([shape.heads, shape.epsilon, shape.pixel_mean, shape.pixel_std]).encode())
    for key in sorted(tensors):
        digest.update(tensors[key].tobytes())
    origin = {"revision": folder.name} if on_hub else {"folder": str(folder.absolute())}
    return Weights(backbone, digest.hexdigest(), **origin)


def _with_overrides(shape: Architecture, settings: BackboneSettings) -> Architecture:
    if settings.image_size % shape.patch:
        below = settings.image_size // shape.patch * shape.patch
        raise C2PromptError(
            f"backbone.image_size is {settings.image_size}, which the {shape.patch}-pixel patches of {settings.name} "
            f"do not divide. Use a multiple, such as {below or shape.patch}."
        )
    return replace(
        shape,
        image_size=settings.image_size,
        epsilon=settings.epsilon or shape.epsilon,
        pixel_mean=settings.pixel_mean or shape.pixel_mean,
        pixel_std=settings.pixel_std or shape.pixel_std,
    )


def _download(name: str, revision: str | None) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise C2PromptError(f"backbone.name is {name!r}, which is neither a folder nor a Hub name. {_CHOICES}")
    folder = _fetch(name, "config.json", revision).parent
    family, _ = _read_architecture(folder, name)  # Refuses another kind of model before its weights are fetched.
    if family != "timm":
        _fetch(name, "preprocessor_config.json", revision)
    return _fetch(name, "model.safetensors", revision).parent


def _fetch(name: str, file: str, revision: str | None) -> Path:
    """A cached file is used as it is, so that a run needs the network once and its weights never change under it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, file, revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file, revision=revision))
    except Exception as error:  # The Hub's client raises those of whichever HTTP library it uses.
        raise C2PromptError(
            f"backbone.name is {name!r}, but its {file} is not cached and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name and the network. {_CHOICES}"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise C2PromptError(
            f"Cannot read {path} ({error}). backbone.name needs a folder with config.json and model.safetensors."
        ) from error


def _read_architecture(folder: Path, name: str) -> tuple[str, Architecture]:
    config = _read_json(folder / "config.json")
    if match := re.fullmatch(r"vit_(tiny|small|base|large)_patch(\d+)_(\d+)", str(config.get("architecture"))):
        return "timm", _timm_architecture(config, match[1], int(match[2]), int(match[3]))
    family = config.get("model_type", config.get("architecture"))
    if family not in ("vit", "dinov2") or config.get("hidden_act", "gelu") != "gelu" or config.get("use_swiglu_ffn"):
        raise C2PromptError(
            f"backbone.name is {name!r}, a {family!r} model that cannot be loaded. Supported are Hugging Face ViT and "
            "DINOv2 with a plain GELU MLP, and timm's vit_{tiny,small,base,large}_patchP_SIZE."
        )
    preprocessor_file = folder / "preprocessor_config.json"
    preprocessor = _read_json(preprocessor_file) if preprocessor_file.exists() else {}
    mean, std = _DEFAULT_PIXELS.get(family, (_HALF, _HALF))
    mean, std = preprocessor.get("image_mean", mean), preprocessor.get("image_std", std)
    if not preprocessor.get("do_normalize", True):
        mean, std = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    width = config.get("hidden_size", 768)
    return family, Architecture(
        width=width,
        depth=config.get("num_hidden_layers", 12),
        heads=config.get("num_attention_heads", 12),
        mlp_width=config.get("intermediate_size", 3072) if family == "vit" else int(width * config.get("mlp_ratio", 4)),
        patch=config.get("patch_size", 16 if family == "vit" else 14),
        image_size=config.get("image_size", 224),
        epsilon=config.get("layer_norm_eps", 1e-12 if family == "vit" else 1e-6),
        pixel_mean=tuple(np.broadcast_to(mean, 3).tolist()),
        pixel_std=tuple(np.broadcast_to(std, 3).tolist()),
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
        pixel_mean=tuple(pixels.get("mean", _HALF)),
        pixel_std=tuple(pixels.get("std", _HALF)),
    )


def _read_tensors(folder: Path, name: str) -> dict[str, np.ndarray]:
    try:
        return load_file(folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        raise C2PromptError(
            f"Cannot read the weights of {name} ({error}). A whole model.safetensors is needed; "
            "pickled .bin and .pth files are never opened."
        ) from error
