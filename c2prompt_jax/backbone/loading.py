"""Finds a backbone by Hub name or folder, and reads it. Only JSON and safetensors are opened, so no code runs."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from c2prompt_jax.backbone import families, hub, random
from c2prompt_jax.backbone.architecture import Architecture
from c2prompt_jax.backbone.layouts import LAYOUTS, convert
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.settings import BackboneSettings

_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"
_WEIGHTS, _SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Weights:
    backbone: Backbone
    fingerprint: str
    revision: str | None = None  # The Hub commit, for weights that came from there.
    folder: str | None = None  # The absolute path, for weights that were given as a folder.
    has_old_positions: bool = False  # Resized as the first release did, for a run that it stored.
    by_client: tuple["Weights", ...] = ()  # Those of `backbone.by_client`.

    def description(self) -> dict[str, Any]:
        """What a stored run knows them by."""
        others = {"by_client": [each.fingerprint for each in self.by_client]} if self.by_client else {}
        return {"fingerprint": self.fingerprint, "revision": self.revision, "folder": self.folder, **others}


def load_weights(settings: BackboneSettings, revision: str | None = None, trained_with: str | None = None) -> Weights:
    """Loads `settings.name`: a folder, a Hub name, `random:tiny`, `random:small` or `random:vit_b16`.

    `trained_with` is the fingerprint that a stored run has, which tells how its position embeddings were resized.
    """
    weights = _load(settings, revision, trained_with)
    others = {
        name: _load(BackboneSettings(name, settings.image_size))
        for name in {*(settings.by_client or ())} - {settings.name}
    }
    return replace(weights, by_client=tuple(others.get(name, weights) for name in settings.by_client or ()))


def _load(settings: BackboneSettings, revision: str | None = None, trained_with: str | None = None) -> Weights:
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
    preprocessor = _read_json(folder / _PREPROCESSOR) if (folder / _PREPROCESSOR).exists() else None
    family, trained = families.describe(_read_json(folder / _CONFIG), preprocessor or {}, name)
    shape, layout, tensors = _with_overrides(trained, settings), LAYOUTS[family], _read_tensors(folder, name)
    if preprocessor is None and family != "timm" and not (settings.pixel_mean and settings.pixel_std):
        note(
            f"{name} has no {_PREPROCESSOR} at hand, so pixels get the mean {shape.pixel_mean} and the deviation "
            f"{shape.pixel_std}. If it was trained with others, set backbone.pixel_mean and backbone.pixel_std."
        )

    fingerprint = _fingerprint(tensors, shape)
    is_resized = family == "timm" and shape.image_size != trained.image_size
    if has_old_positions := is_resized and trained_with == fingerprint:
        layout = replace(layout, antialias=False)
        note("This run was started with position embeddings resized without timm's antialiasing, and keeps them.")
    elif is_resized:
        fingerprint = hashlib.sha256(f"{fingerprint} antialiased".encode()).hexdigest()
    backbone = convert(tensors, layout, shape, trained.image_size, name)
    commit, path = (folder.name, None) if on_hub else (None, str(folder.absolute()))
    return Weights(backbone, fingerprint, commit, path, has_old_positions)


def _fingerprint(tensors: dict[str, np.ndarray], shape: Architecture) -> str:
    """Of the tensors, and of what the config adds to them. Stored runs hold these, so the recipe must not change."""
    activation = [] if shape.activation == "gelu" else [shape.activation]
    settings = [shape.heads, shape.epsilon, shape.pixel_mean, shape.pixel_std, *activation]
    digest = hashlib.sha256(json.dumps(settings).encode())
    for key in sorted(tensors):
        digest.update(tensors[key].tobytes())
    return digest.hexdigest()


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
        raise C2PromptError(f"backbone.name is {name!r}, which is neither a folder nor a Hub name. {hub.CHOICES}")
    if (config := hub.fetch(name, _CONFIG, revision)) is None:
        raise C2PromptError(f"backbone.name is {name!r}, a repository without a {_CONFIG}. {hub.CHOICES}")
    family, _ = families.describe(_read_json(config), {}, name)  # Refuses another kind before its weights are fetched.
    folder, commit = config.parent, config.parent.name
    if hub.is_cached(name, _SHARD_INDEX, commit) or not hub.fetch(name, _WEIGHTS, commit):
        index = hub.fetch(name, _SHARD_INDEX, commit)
        for shard in _shard_names(index) if index else ():
            hub.fetch(name, shard, commit)
    if family != "timm":
        with suppress(hub.UnreachableError):
            hub.fetch(name, _PREPROCESSOR, commit)
    return folder


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise C2PromptError(
            f"Cannot read {path} ({error}). backbone.name needs a folder with config.json and model.safetensors."
        ) from error


def _shard_names(index: Path) -> list[str]:
    shards = _read_json(index).get("weight_map")
    names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise C2PromptError(f"{index} must have a weight_map that names files beside it. Get it again.")
    return names


def _read_tensors(folder: Path, name: str) -> dict[str, np.ndarray]:
    if not ((folder / _WEIGHTS).exists() or (folder / _SHARD_INDEX).exists()):
        raise C2PromptError(
            f"{name} has no {_WEIGHTS}. Weights in .bin or .pth files are pickles, which can run code, so they are "
            "never opened. If you trust them, convert them with transformers' "
            f"AutoModel.from_pretrained(NAME).save_pretrained(FOLDER), copy any {_PREPROCESSOR} there, and give that "
            "folder as backbone.name."
        )
    files = [_WEIGHTS] if (folder / _WEIGHTS).exists() else _shard_names(folder / _SHARD_INDEX)
    tensors: dict[str, np.ndarray] = {}
    for file in files:
        try:
            tensors |= load_file(folder / file)
        except (OSError, SafetensorError) as error:
            raise C2PromptError(
                f"Cannot read the weights of {name} ({error}). A whole {file} is needed, so get it again."
            ) from error
    return tensors
