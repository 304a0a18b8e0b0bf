"""An export: a folder with a model's description in JSON and its arrays in safetensors."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from c2prompt_jax.backbone.vit import Architecture
from c2prompt_jax.base.arrays import PyTree, named_leaves
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import plain_failures
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.storage import atomically
from c2prompt_jax.data.decoding import Centre
from c2prompt_jax.store.checkpoints import checksum, require_known_format
from c2prompt_jax.store.required_keys import EXPORT, first_missing

FORMAT = 1
_DESCRIPTION, _ARRAYS = "model.json", "model.safetensors"


def is_export(folder: Path) -> bool:
    return (folder / _DESCRIPTION).is_file() and not (folder / "experiment.json").exists()


def require_room(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or set(folder.iterdir()) - _leftovers(folder)):
        raise C2PromptError(f"{folder} already exists. Export to a new or empty folder.")


def write_export(
    folder: Path,
    arrays: dict[str, np.ndarray],
    manifest: dict[str, Any],
    settings: Settings,
    shape: Architecture,
    rounds_done: int,
    unknown_thresholds: dict[str, float],
) -> None:
    config = {
        name: section for name, section in settings.to_dict().items() if name not in ("aggregator", "origin", "runtime")
    }
    name = settings.backbone.name if manifest["weights"]["folder"] is None else Path(settings.backbone.name).name
    config["data"] |= {"path": None, "image_folder": None}
    config["backbone"]["name"] = name
    description = {
        "format": FORMAT,
        "class_names": manifest["timeline"]["class_names"],
        "preprocessing": vars(Centre.of(settings.data, shape.image_size))
        | {"mean": shape.pixel_mean, "std": shape.pixel_std},
        "weights": manifest["weights"] | {"name": name, "folder": None},
        "colour": manifest.get("colour", False),
        "rounds_done": rounds_done,
        "unknown_thresholds": unknown_thresholds,
        "checksum": checksum(arrays, None),
        "method": manifest.get("method"),
        "config": config,
        "timeline": manifest["timeline"],
    }
    with plain_failures():
        for leftover in sorted(_leftovers(folder), reverse=True):  # The arrays go before the sign that they are ours.
            leftover.unlink()
        with atomically(folder / _DESCRIPTION) as description_file:
            description_file.write_text(json.dumps(description, indent=1))
            with atomically(folder / _ARRAYS) as arrays_file:
                arrays_file.write_bytes(save(arrays))


def _leftovers(folder: Path) -> set[Path]:
    """What a killed export left. Arrays count only beside a partial description, or they may be anyone's."""
    of_description, of_arrays = (set(folder.glob(f".{name}.*.partial")) for name in (_DESCRIPTION, _ARRAYS))
    is_half_done = of_description and not (folder / _DESCRIPTION).exists()
    return of_description | of_arrays | (set(folder.glob(_ARRAYS)) if is_half_done else set())


def read_description(folder: Path) -> dict[str, Any]:
    file = folder / _DESCRIPTION
    try:
        description: dict[str, Any] = json.loads(file.read_bytes())
        require_known_format(description, FORMAT, file)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise C2PromptError(f"{file} is damaged, or is not one of our exports.") from error
    if missing := first_missing(description, EXPORT):
        raise C2PromptError(f"{file} lacks {missing}. Export the run again.")
    return description


def read_state(folder: Path, template: PyTree, expected: str) -> PyTree:
    """An array that prediction does not need was not exported, and comes as zeros."""
    file = folder / _ARRAYS
    try:
        arrays = load_file(file)
    except (OSError, SafetensorError):
        arrays = {}
    if checksum(arrays, None) != expected:
        raise C2PromptError(f"{file} is missing or damaged. Copy or export it again.")
    leaves = [
        jax.numpy.asarray(arrays[name]) if name in arrays else np.broadcast_to(leaf.dtype.type(0), leaf.shape)
        for name, leaf in named_leaves(template).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
