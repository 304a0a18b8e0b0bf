"""Opens a trained model from a work directory or an export, and writes exports. Only JSON and arrays are read."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from c2prompt_jax.backbone.loading import Weights, load_weights
from c2prompt_jax.backends.vmap.planner import choose_precision
from c2prompt_jax.backends.vmap.steps import Frozen
from c2prompt_jax.base.arrays import PyTree, used_inputs
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import plain_failures
from c2prompt_jax.base.messages import audience, note
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.storage import atomically, local_path
from c2prompt_jax.config import resolve, resolve_stored
from c2prompt_jax.config.fingerprints import describe_method
from c2prompt_jax.data.decoding import Centre
from c2prompt_jax.federation.modes import Member, members_of, respondents_of
from c2prompt_jax.inference.model import Inputs, Model
from c2prompt_jax.scenarios.timeline import Timeline
from c2prompt_jax.store.checkpoints import checksum, named_leaves, require_known_format
from c2prompt_jax.store.required_keys import EXPORT, first_missing
from c2prompt_jax.store.workdir import Workdir

FORMAT = 1
_DESCRIPTION, _ARRAYS = "model.json", "model.safetensors"

PathLike = str | os.PathLike[str]


class _Stored(NamedTuple):
    manifest: dict[str, Any]
    settings: Settings
    weights: Weights
    members: list[Member]
    rounds_done: int
    state: PyTree


def load(
    path: PathLike, *, backbone: PathLike | None = None, precision: str = "auto", client: int | None = None
) -> Model:
    """Opens an export, or the latest checkpoint of a work directory, finished or not.

    `backbone` says where the run's backbone is now, if it has moved. Its weights must be the same.
    `precision` is as `runtime.precision`, for the device at hand.
    `client` picks a model of a run with `federation.mode=alone`.
    """
    runtime, stored = resolve({"runtime": {"precision": precision}}).runtime, _open(path, backbone)
    prepared = stored.weights.backbone.prepared(
        choose_precision(runtime, jax.local_devices()[0]), unroll=False, remat=False
    )
    return Model(
        jax.device_put(Frozen(prepared, stored.members[0].method.first_block)),
        respondents_of(stored.members, stored.state, stored.rounds_done - 1),
        Timeline.from_dict(stored.manifest["timeline"]),
        Inputs(
            Centre.of(stored.settings.data, stored.settings.backbone.image_size),
            stored.settings.data.pixel_range,
            stored.manifest.get("colour", False),
        ),
        client,
    )


def export(
    workdir: PathLike, destination: PathLike, *, backbone: PathLike | None = None, unfinished: bool = False
) -> Path:
    """Writes a run's final model to a new folder, which `load` opens, and returns that folder.

    It holds what prediction needs, and neither images nor the backbone. `backbone` is as for `load`.
    With `unfinished`, the model of the latest sound checkpoint will do.
    """
    folder = local_path(destination, "An export")
    if folder.exists() and (folder.is_file() or set(folder.iterdir()) - _leftovers(folder)):
        raise C2PromptError(f"{folder} already exists. Export to a new or empty folder.")
    stored = _open(workdir, backbone)
    if not unfinished and stored.rounds_done < (rounds := Timeline.from_dict(stored.manifest["timeline"]).rounds):
        raise C2PromptError(
            f"{workdir} has a model only after {stored.rounds_done} of its {rounds} rounds. Run its command again, "
            "which finishes or mends it, or export that model with --unfinished (unfinished=True)."
        )
    arrays, settings, shape = _needed(stored), stored.settings, stored.weights.backbone.architecture
    config = {
        name: section for name, section in settings.to_dict().items() if name not in ("aggregator", "origin", "runtime")
    }
    name = settings.backbone.name if stored.manifest["weights"]["folder"] is None else Path(settings.backbone.name).name
    config["data"] |= {"path": None, "image_folder": None}
    config["backbone"]["name"] = name
    description = {
        "format": FORMAT,
        "class_names": stored.manifest["timeline"]["class_names"],
        "preprocessing": vars(Centre.of(settings.data, shape.image_size))
        | {"mean": shape.pixel_mean, "std": shape.pixel_std},
        "weights": stored.manifest["weights"] | {"name": name, "folder": None},
        "colour": stored.manifest.get("colour", False),
        "rounds_done": stored.rounds_done,
        "checksum": checksum(arrays, None),
        "method": stored.manifest.get("method"),
        "config": config,
        "timeline": stored.manifest["timeline"],
    }
    with plain_failures():
        for leftover in sorted(_leftovers(folder), reverse=True):  # The arrays go before the sign that they are ours.
            leftover.unlink()
        with atomically(folder / _DESCRIPTION) as description_file:
            description_file.write_text(json.dumps(description, indent=1))
            with atomically(folder / _ARRAYS) as arrays_file:
                arrays_file.write_bytes(save(arrays))
    return folder


def _leftovers(folder: Path) -> set[Path]:
    """What a killed export left. Arrays count only beside a partial description, or they may be anyone's."""
    of_description, of_arrays = (set(folder.glob(f".{name}.*.partial")) for name in (_DESCRIPTION, _ARRAYS))
    is_half_done = of_description and not (folder / _DESCRIPTION).exists()
    return of_description | of_arrays | (set(folder.glob(_ARRAYS)) if is_half_done else set())


def _open(path: PathLike, backbone: PathLike | None) -> _Stored:
    folder = Workdir(path)
    is_export = (folder.path / _DESCRIPTION).is_file() and not (folder.path / "experiment.json").exists()
    with plain_failures(), audience(to_stderr=True):
        manifest = _read_description(folder.path / _DESCRIPTION) if is_export else folder.require_manifest()
        settings, trained_with = resolve_stored(manifest["config"]), manifest["weights"]
        name = os.fspath(backbone or trained_with["folder"] or settings.backbone.name)
        if not (backbone or trained_with["revision"] or name.startswith("random:") or Path(name).exists()):
            raise C2PromptError(
                f"The backbone was the folder {name}. Say where it is now, as `backbone` or --backbone."
            )
        revision = None if backbone else trained_with["revision"]
        weights = load_weights(replace(settings.backbone, name=name), revision, trained_with["fingerprint"])
        if weights.fingerprint != trained_with["fingerprint"]:
            raise C2PromptError(
                f"The weights of {name} are not those that {folder.path} was trained with. Give those as `backbone`."
            )
        if describe_method(settings.method.name) != manifest.get("method"):
            note(f"The source of the method {settings.method.name} has changed since this model was trained.")

        timeline = Timeline.from_dict(manifest["timeline"])
        members = members_of(settings, timeline, weights.backbone.architecture)
        shapes = [jax.eval_shape(member.method.init) for member in members]
        template = shapes if settings.federation.mode == "alone" else shapes[0]
        if is_export:
            rounds_done, state = (
                manifest["rounds_done"],
                _read_arrays(folder.path / _ARRAYS, template, manifest["checksum"]),
            )
        elif checkpoint := folder.checkpoints.restore(template):
            rounds_done, state = checkpoint[:2]
        else:
            raise C2PromptError(f"{folder.path} has no checkpoint yet. Run it for at least one round.")
        if rounds_done < timeline.rounds:
            note(f"This is the model after {rounds_done} of the run's {timeline.rounds} rounds.")
    return _Stored(manifest, settings, weights, members, rounds_done, state)


def _needed(stored: _Stored) -> dict[str, np.ndarray]:
    """The arrays of the state that the predictors are made from."""

    def predictors(state: PyTree) -> PyTree:
        return [each.predictor for each in respondents_of(stored.members, state, stored.rounds_done - 1)]

    leaves = zip(named_leaves(stored.state).items(), used_inputs(jax.make_jaxpr(predictors)(stored.state)), strict=True)
    return {name: np.asarray(leaf, order="C") for (name, leaf), is_used in leaves if is_used}


def _read_description(file: Path) -> dict[str, Any]:
    try:
        description: dict[str, Any] = json.loads(file.read_bytes())
        require_known_format(description, FORMAT, file)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise C2PromptError(f"{file} is damaged, or is not one of our exports.") from error
    if missing := first_missing(description, EXPORT):
        raise C2PromptError(f"{file} lacks {missing}. Export the run again.")
    return description


def _read_arrays(file: Path, template: PyTree, expected: str) -> PyTree:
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
