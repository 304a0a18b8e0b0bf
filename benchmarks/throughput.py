"""Training images a second: Powder's step with distillation on ViT-B/16 at 224 px, in PyTorch and in our engine.

Every contender has the same weights, clients and batches. They must give the same losses, and are then timed in turns.
Ours are timed as whole rounds of local training, with all the host's work.
`ours_fast` has the settings of `--fast`, and `ours_half_patches` adds patch dropout. These change the experiment,
so their losses are their own.
"""

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the same GPU.

import jax
import jax.numpy as jnp
import numpy as np
from common import configured, report

import c2prompt_jax as c2
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import WithMemory
from c2prompt_jax.backends.vmap.inputs import Client
from c2prompt_jax.base.arrays import take
from c2prompt_jax.base.settings import FAST_FIELDS
from c2prompt_jax.methods import Clients
from c2prompt_jax.runner import engine
from c2prompt_jax.runner.costs import estimate_costs

ROUNDS, EPOCHS = 3, 10  # The shortest task of the paper's ImageNet-R protocol.
CHANGED = {"ours_fast": FAST_FIELDS, "ours_half_patches": FAST_FIELDS | {"train.patch_dropout": 0.5}}


class Engine:
    """Our engine, with one batch for each client, in a round that distils."""

    def __init__(self, method: str, augment: str, epochs: int, flags: argparse.Namespace, **more: Any) -> None:
        classes = min(20, flags.batch)
        per_class = flags.batch // classes
        half = np.random.default_rng(0).integers(0, 256, (classes * per_class * flags.clients, 224, 112, 3), np.uint8)
        images, labels = np.concatenate([half, half[:, :, ::-1]], axis=2), np.arange(len(half)) % classes
        fields = {
            "backbone.name": flags.backbone,
            "data.centre_share": 1.0,
            "scenario.clients": flags.clients,
            "scenario.phases": 1,
            "scenario.classes_per_task": classes,
            "scenario.share": None,
            "train.epochs": epochs,
            "train.batch_size": classes * per_class,
            "train.augment": augment,
            "runtime.unroll": True,  # As a run of the paper's size chooses.
        }
        data = c2.Arrays(images, labels, 255 - images[:classes], labels[:classes])
        self.simulation = engine.Engine.of(configured("imagenet_r", method, fields | more), data=data)
        self.method, self.now = self.simulation.server.method, self.simulation.timeline.round(1)
        self.memory = self.simulation.init().clients
        self.image_steps = len(images) * epochs

    def start(self) -> Any:
        simulation, journal = self.simulation, Journal()
        return simulation.server.change_phase(simulation.init(), simulation.backend(journal), journal).method

    def clients(self, journal: Journal, **train: Any) -> Clients:
        federation = replace(self.simulation.federation, train=replace(self.simulation.federation.train, **train))
        backend = replace(self.simulation.backend(journal), federation=federation)
        return Clients(WithMemory(backend, self.memory), federation, self.now)

    def round(self, state: Any) -> None:
        jax.block_until_ready(self.method.train(state, self.now, self.clients(Journal())))

    def first_losses(self, state: Any) -> list[list[float]]:
        """Images are symmetric and this crop is the whole image, so every contender sees the same pixels."""
        journal = Journal()
        self.method.train(state, self.now, self.clients(journal, crop_area=(1, 1), crop_aspect=(1, 1)))
        return [entry["loss"][:2] for entry in sorted(journal.losses, key=lambda entry: entry["client"])]

    def refill(self) -> None:
        """Computes the kept views again, as a task's first round does."""
        cache, federation = self.simulation.device_cache, self.simulation.federation
        who, count = np.flatnonzero(self.now.active).tolist(), federation.clients
        classes = take((federation.class_mask, federation.task_classes), self.now.task_ids)
        clients = Client(*classes, key_data=np.zeros((count, 2), np.uint32), step_count=np.ones(count, np.int32))
        cache.clear()
        cache.assign(self.now.holding_ids, who)
        cache.load_pixels(who, clients, variant=None, unlabelled=np.zeros(count, bool))

    def rate_with_refills(self, state: Any) -> float:
        return self.image_steps / (seconds(self.refill) / ROUNDS + seconds(lambda: self.round(state)))

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        data = self.simulation.experiment.data
        return [
            (
                data.store.load(task.all_train, data.centre, (224, 224)) / np.float32(255),
                task.head_rows(data.catalogue.labels[task.all_train], client=0),
            )
            for task in data.plan.tasks
        ]

    def gflop_per_image(self) -> float:
        flops = estimate_costs(self.simulation).flops
        return (flops["training"] + flops["kept views"]) / (ROUNDS * self.image_steps) / 1e9


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def matmul_rate(dtype: str) -> Callable[[], float]:
    """Measures GFLOP/s of large square products, in the precision that the backbone uses."""
    size, count = (2048, 12) if jax.default_backend() == "cpu" else (8192, 100)
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda a, b: jnp.matmul(a, b, precision="highest" if dtype == "float32" else None))

    def work() -> None:
        for _ in range(count - 1):
            multiply(matrix, matrix)
        multiply(matrix, matrix).block_until_ready()

    work()
    return lambda: 2 * size**3 * count / seconds(work) / 1e9


def main(flags: argparse.Namespace) -> None:
    on_cpu = jax.default_backend() == "cpu"
    ours, cached = Engine("powder", "crop", 2 if on_cpu else EPOCHS, flags), Engine("powder", "flip", EPOCHS, flags)
    paper = Engine("c2prompt", "crop", 2 if on_cpu else EPOCHS, flags)
    changed = {name: Engine("powder", "crop", EPOCHS, flags, **fields) for name, fields in CHANGED.items()}
    state = cached.start()
    paper_state = replace(paper.method.init(), **vars(state))
    losses = {"ours": ours.first_losses(state), "ours_cached": cached.first_losses(state)}
    gflop = {
        "ours": ours.gflop_per_image(),
        "ours_cached": cached.gflop_per_image(),
        **{name: each.gflop_per_image() for name, each in changed.items()},
        "c2prompt": paper.gflop_per_image(),
    }
    paper.round(paper_state)
    for each in changed.values():
        each.round(state)
    rates = {
        "ours": lambda: ours.image_steps / seconds(lambda: ours.round(state)),
        "ours_cached": lambda: cached.rate_with_refills(state),
        **{name: partial(each.rate_with_refills, state) for name, each in changed.items()},
        "c2prompt": lambda: paper.image_steps / seconds(lambda: paper.round(paper_state)),
        "matmul": matmul_rate(ours.simulation.execution.precision),
    }

    if jax.default_backend() != "tpu":
        from torch_powder import Powder

        step_count, backbone = 1 if on_cpu else 2, ours.simulation.experiment.weights.backbone
        for name, tuned in ("reference", False), ("tuned", True):
            rival = Powder(backbone, jax.device_get(state), cached.batches(), tuned, compiled=tuned and flags.compile)
            losses[name], gflop[name] = rival.steps(2), rival.gflop_per_image()
            images = step_count * cached.image_steps / EPOCHS
            rates[name] = lambda rival=rival, images=images: images / seconds(lambda: rival.steps(step_count))

    # The second loss follows a step of Adam, so it checks the gradients and the distillation too.
    difference = max(np.abs(np.divide(found, losses["ours"]) - 1).max() for found in losses.values())
    if difference > (0.005 if ours.simulation.execution.precision == "float32" else 0.1):
        raise SystemExit(f"The contenders' losses differ: {losses}")

    turns = [{name: measure() for name, measure in rates.items()} for _ in range(flags.repeats)]
    samples = {name: [turn[name] for turn in turns] for name in rates}
    medians = {name: float(np.median(values)) for name, values in samples.items()}
    matmul = medians.pop("matmul")
    measured = {
        "settings": {name: value for name, value in vars(flags).items() if name != "json"}
        | {"batch": cached.image_steps // EPOCHS // flags.clients},
        "precision": ours.simulation.execution.precision,
        "losses": losses,
        "largest_relative_loss_difference": difference,
        "images_per_second": medians,
        "gflop_per_image": gflop,
        "matmul_gflop_per_second": matmul,
        "share_of_matmul_rate": {name: medians[name] * gflop[name] / matmul for name in medians},
        "spread": {name: [min(values), max(values)] for name, values in samples.items()},
    }
    report(measured, flags.json)


if __name__ == "__main__":
    accelerated = jax.default_backend() != "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--clients", type=int, default=5 if accelerated else 2)
    parser.add_argument("--batch", type=int, default=60 if accelerated else 4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--backbone", default="random:vit_b16")
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=accelerated, help="use torch.compile in `tuned`"
    )
    main(parser.parse_args())
