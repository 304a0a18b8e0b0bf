"""Whether the paper's configs fit one 16 GB chip at their true batch size, by the compiler's memory analysis.

Execution is planned as for an accelerator of that size, and compiled for the device at hand.
"""

import argparse
from pathlib import Path

from common import configured, generated, report

from c2prompt_jax.backends.vmap.planner import choose_execution
from c2prompt_jax.config import resolve
from c2prompt_jax.runner.costs import estimate_costs
from c2prompt_jax.runner.dry_run import peak_bytes
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import prepare_experiment

# Classes, training images that a task takes of each, and the stored side of an image.
SIZES = {"imagenet_r": (200, 24, 448), "domainnet": (345, 24, 448), "cifar100": (100, 100, 32)}


def measure(name: str, precision: str) -> dict[str, object]:
    classes, per_task, side = SIZES[name]
    # One phase has as many images in play as any other, and the pool of slots is a few megabytes.
    fields = {
        "backbone.name": "random:vit_b16",
        "scenario.phases": 1,
        "scenario.share": 1.0,
        "scenario.slicing": "by_phase",
    }
    settings = resolve(
        configured(
            name,
            "c2prompt",
            fields | {"runtime.memory_gb": 16, "runtime.precision": precision, "runtime.unroll": False},
        )
    )
    experiment = prepare_experiment(settings, generated(classes, per_task, 1, 32))
    experiment.data.__dict__["training_images"] = experiment.data.training_images._replace(shape=(side, side))
    execution = choose_execution(experiment.workload(experiment.data.plan), settings.runtime, platform="tpu")
    programs = estimate_costs(Engine(experiment), execution).programs
    chosen = {field: getattr(execution, field) for field in ("batch_size", "micro_batch", "lanes", "remat")}
    return chosen | {f"{purpose}_gb": round(peak_bytes(program) / 1e9, 2) for purpose, program in programs.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--precision", nargs="+", default=["bfloat16", "float32"])
    flags = parser.parse_args()
    report(
        {f"{name}, {precision}": measure(name, precision) for name in SIZES for precision in flags.precision},
        flags.json,
    )
