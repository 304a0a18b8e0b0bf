"""`c2prompt check`: tries this machine's arithmetic, storage and speed on generated images and random weights."""

import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax.backbone.loading import Weights
from c2prompt_jax.backbone.random import random_architecture, random_backbone
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.vmap import attention_choice
from c2prompt_jax.backends.vmap.mesh import Devices
from c2prompt_jax.backends.vmap.planner import choose_precision
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.machine import allow_cpu, plain_failures, versions
from c2prompt_jax.base.messages import audience, duration, say
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.base.settings import RuntimeSettings
from c2prompt_jax.base.storage import atomically, local_path
from c2prompt_jax.config import get_config, resolve
from c2prompt_jax.data.own.arrays import Arrays
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import Experiment
from c2prompt_jax.runner.preparation import prepare_data
from c2prompt_jax.store.checkpoints import try_saving
from c2prompt_jax.store.workdir import Workdir

FORMAT = 1
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}  # Of an update's length.
IMAGENET_R_IMAGE_STEPS = 360_000  # 5 clients, 15 rounds, 10 epochs, and about 480 images in a task.
IMAGENET_R_WORK = 1.17  # All its operations under c2prompt, with testing, over those of as many steps of Powder.
_ROUND_SECONDS = 5  # That the speed is measured for, at least.


def check(
    workdir: str | os.PathLike[str] = "runs", *, json_file: str | os.PathLike[str] | None = None, quick: bool = False
) -> dict[str, Any]:
    """Prints whether this machine can be trusted with a run, and how fast it is. It needs no network.

    Args:
        workdir: Where a checkpoint is saved, restored and removed again.
        json_file: Where to keep the findings, which are also returned.
        quick: Compare steps of a tiny network, and measure no speed.

    Raises:
        C2PromptError: If any part fails, once all have been tried.
    """
    folder, file = Workdir(workdir).path, local_path(json_file, "The JSON file") if json_file else None
    if file and file.is_dir():
        raise C2PromptError(f"{file} is a folder. Name a file for the findings.")
    allow_cpu()
    failures: list[str] = []

    def attempt(title: str, part: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with plain_failures():
                return part(*arguments)
        except Exception as error:  # Whatever a driver or a file system raises is a finding.
            reason = str(error) if isinstance(error, C2PromptError) else f"{type(error).__name__}: {first_line(error)}"
            say(f"{title}: FAILED")
            failures.append(f"{title}: {reason}")
            return None

    with audience():
        found: dict[str, Any] = {"format": FORMAT, "versions": versions()}
        say("Versions: " + ", ".join(f"{name} {version}" for name, version in found["versions"].items()))
        found["devices"] = attempt("Devices", _devices)
        found["checkpoint"] = attempt("Checkpoint", _checkpoint, folder)
        reference = found["devices"] and attempt("Reference step on the CPU", _updates, "float32", quick, True)
        found["steps"] = {
            precision: reference and attempt(f"Step in {precision}", _compare_step, precision, reference, quick)
            for precision in TOLERANCES
        }
        found["attention"] = None if quick or not found["devices"] else attempt("Attention", _attention)
        found["speed"] = None if quick or not found["devices"] else attempt("Speed", _speed)
        found |= {"passed": not failures, "failures": failures}
        if file:
            with plain_failures(), atomically(file) as partial:
                partial.write_text(json.dumps(found, indent=1) + "\n")
        if failures:
            raise C2PromptError("\n  ".join(["This machine failed the check.", *failures]))
        say("This machine passed the check.")
    return found


def _devices() -> dict[str, Any]:
    kinds, precision = Counter(device.device_kind for device in jax.devices()), _usual_precision()
    say(f"Devices: {', '.join(f'{count} x {kind}' for kind, count in kinds.items())}; runs use {precision}")
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi"):
        say('If this machine has an NVIDIA GPU, JAX does not see it: pip install "jax[cuda13]", or "jax[cuda12]".')
    return {"platform": jax.default_backend(), "kinds": dict(kinds), "cores": os.cpu_count(), "precision": precision}


def _usual_precision() -> str:
    return choose_precision(RuntimeSettings(), jax.local_devices()[0])


def _checkpoint(folder: os.PathLike[str]) -> dict[str, Any]:
    try_saving(folder)
    say(f"Checkpoint: saved and restored in {folder}")
    return {"workdir": os.fspath(folder)}


def _compare_step(precision: str, reference: PyTree, quick: bool) -> dict[str, float]:
    errors = jax.tree.map(
        lambda found, wanted: np.linalg.norm(found - wanted) / np.linalg.norm(wanted),
        _updates(precision, quick, as_reference=False),
        reference,
    )
    error, tolerance = float(np.max(jax.tree.leaves(errors))), TOLERANCES[precision]
    finding = f"its update differs by {error:.1e} from the CPU's in float32, and {tolerance:g} is allowed"
    if not error <= tolerance:
        remedy = "Set runtime.precision=float32." if precision == "bfloat16" else "Try another JAX or driver."
        raise C2PromptError(f"{finding}. {remedy}")
    say(f"Step in {precision}: {finding}")
    return {"difference": error, "tolerance": tolerance}


def _updates(precision: str, quick: bool, as_reference: bool) -> dict[str, np.ndarray]:
    """What two clients learn in a round of two steps, through three blocks of ViT-B/16's size.

    The reference takes one image at a time on the CPU. So even without an accelerator, two programs are compared.
    """
    config = _config("random:tiny" if quick else "random:vit_b16", clients=2, batch=2, epochs=2)
    config.backbone.image_size = 16 if quick else 224
    config.method.blocks = (1,)
    config.train.update(optimizer="sgd", learning_rate=0.01)  # Adam would amplify rounding.
    config.runtime.precision = precision
    if as_reference:
        config.runtime.update(devices=1, client_chunk=1, micro_batch=1, keep_gb=0, attention="plain")
    engine = _engine(config, depth=3)
    with _on_cpu(engine) if as_reference else jax.default_device(None):
        uploads = engine.round(_as_if_in_round_one(engine))[1].uploads
    assert uploads is not None
    before, after = jax.device_get(((uploads.previous, uploads.previous_heads), (uploads.prompts, uploads.heads)))
    changes = jax.tree.map(np.subtract, after, before)
    return {"prompts": _joined(changes[0]), "heads": _joined(changes[1])}


def _joined(tree: PyTree) -> np.ndarray:
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def _as_if_in_round_one(engine: Engine) -> Any:
    """A first phase's starting state, numbered so that the next round distils, as all but a run's first do."""
    return engine.server.change_phase(engine.init(), engine.backend(Journal()), Journal())._replace(rounds_done=1)


@contextmanager
def _on_cpu(engine: Engine) -> Iterator[None]:
    cpu = jax.local_devices(backend="cpu")[0]
    engine.execution = replace(engine.execution, devices=Devices.of([cpu]))
    with jax.default_device(cpu):
        yield


def _attention() -> dict[str, Any]:
    """A fused kernel that fails here fails no check, since runs then take the plain form."""
    shape, precision, devices = (
        random_architecture("random:vit_b16", 224),
        _usual_precision(),
        Devices.of(jax.local_devices()[:1]),
    )
    kernel, obstacle = attention_choice.fused_kernel_for(shape, devices)
    choice = attention_choice.choose_attention("auto", shape, precision, devices, has_users_code=False)[1]
    say(f"Attention: {choice}")
    found: dict[str, Any] = {"choice": choice}
    if not obstacle:
        with suppress(Exception):  # The choice has said why.
            trial = attention_choice.try_kernel(kernel, shape, precision)
            plain, fused = 1000 * trial.plain_seconds, 1000 * trial.fused_seconds
            say(f"Attention: two blocks take {plain:.2f} ms plain, and {fused:.2f} ms fused")
            found |= trial._asdict()
    return found


def _speed() -> dict[str, float]:
    say("Speed: compiling the step of ViT-B/16...")
    clients, batch, epochs = (1, 8, 1) if jax.default_backend() == "cpu" else (5, 64, 4)
    config = _config("random:vit_b16", clients, batch, epochs)
    config.runtime.unroll = True  # As a run of the paper's size chooses.
    engine, started = _engine(config), time.monotonic()
    state = _as_if_in_round_one(engine)
    engine.round(state)
    rounds, compiled = 0, time.monotonic()
    while (seconds := time.monotonic() - compiled) < _ROUND_SECONDS or not rounds:
        engine.round(state)
        rounds += 1
    rate = rounds * clients * batch * epochs / seconds
    estimate = IMAGENET_R_IMAGE_STEPS * IMAGENET_R_WORK / rate
    say(f"Speed: {rate:,.1f} training images a second, under powder at 224 px in {engine.execution.precision}")
    say(f"configs/imagenet_r.py would take about {duration(estimate)}, besides downloading, decoding and compiling.")
    return {"images_per_second": rate, "first_round_seconds": compiled - started, "imagenet_r_seconds": estimate}


def _config(backbone: str, clients: int, batch: int, epochs: int) -> ConfigDict:
    """`imagenet_r` with one batch for each client."""
    config = get_config("imagenet_r", "powder")
    config.backbone.name = backbone
    config.scenario.update(clients=clients, phases=1, classes_per_task=2, share=1.0, max_train_per_class=batch // 2)
    config.train.update(batch_size=batch, epochs=epochs)
    config.runtime.feature_cache = False
    return config


def _engine(config: ConfigDict, depth: int | None = None) -> Engine:
    settings, count = resolve(config), config.train.batch_size
    shape = random_architecture(settings.backbone.name, settings.backbone.image_size)
    weights = Weights(random_backbone(replace(shape, depth=depth or shape.depth)), settings.backbone.name)
    images = random_for(0, "check").randint(0, 256, (count + 2, shape.image_size, shape.image_size, 3), np.uint8)
    labels = np.arange(count + 2) % 2
    with audience(quiet=True):
        data = prepare_data(settings, Arrays(images[2:], labels[2:], images[:2], labels[:2]))
    return Engine(Experiment(settings, weights, data))
