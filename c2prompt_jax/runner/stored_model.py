"""Opens a trained model from a work directory or an export, and writes exports. Only JSON and arrays are read."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from c2prompt_jax.backends.memory import initial_memory
from c2prompt_jax.backends.vmap.planner import choose_precision
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import plain_failures
from c2prompt_jax.base.messages import audience, note
from c2prompt_jax.base.storage import local_path
from c2prompt_jax.config import resolve, resolve_stored
from c2prompt_jax.config.fingerprints import describe_method, require_same_owner
from c2prompt_jax.data.decoding import Centre
from c2prompt_jax.federation.modes import Federated, mode_of
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.inference.forward import Frozen
from c2prompt_jax.inference.model import Inputs, Model
from c2prompt_jax.scenarios.timeline import Timeline
from c2prompt_jax.store import exports
from c2prompt_jax.store.lineage import stored_weights
from c2prompt_jax.store.workdir import Workdir

PathLike = str | os.PathLike[str]


class _Stored(NamedTuple):
    manifest: dict[str, Any]
    mode: Federated
    state: RunState
    unknown_thresholds: dict[str, float]


def load(
    path: PathLike, *, backbone: PathLike | None = None, precision: str = "auto", client: int | None = None
) -> Model:
    """Opens an export, or the latest checkpoint of a work directory, finished or not.

    `backbone` says where the run's backbone is now, if it has moved. Its weights must be the same.
    `precision` is as `runtime.precision`, for the device at hand.
    `client` picks a client's own model, under `federation.mode=alone` or a method that personalises.
    """
    runtime, stored = resolve({"runtime": {"precision": precision}}).runtime, _open(path, backbone)
    mode, settings = stored.mode, stored.mode.settings
    if "sites" in stored.manifest and (client is not None or mode.method.has_client_models):
        raise C2PromptError("This run was trained at real sites, and a site's own model never leaves it.")
    prepared = mode.backbone.prepared(choose_precision(runtime, jax.local_devices()[0]), unroll=False, remat=False)
    centre = Centre.of(settings.data, settings.backbone.image_size)
    inputs = Inputs(centre, settings.data.pixel_range, stored.manifest.get("colour", False))
    frozen = jax.device_put(Frozen(prepared, mode.members[0].method.first_block))
    return Model(
        frozen,
        mode.models_for(stored.state, client),
        mode.timeline,
        inputs,
        client,
        lambda model: stored.unknown_thresholds,
    )


def export(
    workdir: PathLike, destination: PathLike, *, backbone: PathLike | None = None, unfinished: bool = False
) -> Path:
    """Writes a run's final model to a new folder, which `load` opens, and returns that folder.

    It holds what prediction needs, and neither images nor frozen weights. `backbone` is as for `load`.
    With `unfinished`, the model of the latest sound checkpoint will do.
    """
    folder = local_path(destination, "An export")
    exports.require_room(folder)
    stored = _open(workdir, backbone)
    if not unfinished and stored.state.rounds_done < (rounds := stored.mode.timeline.rounds):
        raise C2PromptError(
            f"{workdir} has a model only after {stored.state.rounds_done} of its {rounds} rounds. "
            "Run its command again, which finishes or mends it, or export that model with "
            "--unfinished (unfinished=True)."
        )
    stored.mode.require_shared_model(stored.state)
    shape = stored.mode.backbone.architecture
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in stored.mode.arrays_to_predict(stored.state).items()}
    exports.write_export(
        folder,
        arrays,
        stored.manifest,
        stored.mode.settings,
        shape,
        stored.state.rounds_done,
        stored.unknown_thresholds,
    )
    return folder


def _open(path: PathLike, backbone: PathLike | None) -> _Stored:
    folder = Workdir(path)
    is_export = exports.is_export(folder.path)
    with plain_failures(), audience(to_stderr=True):
        manifest = exports.read_description(folder.path) if is_export else folder.require_manifest()
        require_same_owner(manifest)
        settings, weights = resolve_stored(manifest["config"]), stored_weights(manifest, folder.path, backbone)
        if describe_method(settings.method.name) != manifest.get("method"):
            note(f"The source of the method {settings.method.name} has changed since this model was trained.")

        mode = mode_of(settings, Timeline.from_dict(manifest["timeline"]), weights)
        shapes = [
            RunState(0, jax.eval_shape(each.method.init), None, initial_memory(each.method)) for each in mode.members
        ]
        template = mode.joined(shapes)
        if "sites" in manifest:  # They have the clients' memory.
            template = template._replace(clients=None)
        if is_export:
            state = RunState(
                manifest["rounds_done"], exports.read_state(folder.path, template.method, manifest["checksum"])
            )
            thresholds = manifest.get("unknown_thresholds", {})
        elif checkpoint := folder.checkpoints.restore(template.method, clients=template.clients):
            state = RunState(checkpoint.rounds_done, checkpoint.state, None, checkpoint.clients)
            was_tested = state.rounds_done % mode.timeline.rounds_per_phase == 0
            validation = checkpoint.record["scores"][-1].get("validation", {}) if was_tested else {}
            thresholds = validation.get("unknown_thresholds", {})
        else:
            raise C2PromptError(f"{folder.path} has no checkpoint yet. Run it for at least one round.")
        if state.rounds_done < mode.timeline.rounds:
            note(f"This is the model after {state.rounds_done} of the run's {mode.timeline.rounds} rounds.")
    return _Stored(manifest, mode, state, thresholds)
