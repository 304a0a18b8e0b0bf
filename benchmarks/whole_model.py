"""The memory that the whole-model methods take on a 16 GB T4, with ViT-B/16 and ten clients, by XLA's analysis.

It needs what the header of compiled.py lists, and no GPU.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from compiled import peak_gb  # First, since it sets XLA's flags.

# isort: split
from common import configured, generated, report
from gpus import GPUS

from c2prompt_jax.backends.vmap.mesh import Devices
from c2prompt_jax.backends.vmap.planner import choose_execution
from c2prompt_jax.config import resolve
from c2prompt_jax.runner.costs import estimate_costs
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import prepare_experiment

METHODS = ("fedavg", "ewc", "lwf", "fisher_avg", "regmean", "ccvr", "fedproto", "target")
# The second phase has the larger loss, and the images are as many as two of CIFAR-100's tasks have.
FIELDS = {"backbone.name": "random:vit_b16", "scenario.phases": 2, "scenario.rounds_per_phase": 1}


def measure(method: str) -> dict[str, object]:
    gpu = GPUS["t4"]
    fields = FIELDS | {"runtime.memory_gb": gpu.memory_gb, "runtime.precision": gpu.precision}
    experiment = prepare_experiment(resolve(configured("cifar100_fcil", method, fields)), generated(20, 500, 1, 32))
    execution = choose_execution(experiment.workload(experiment.data.plan), experiment.settings.runtime, platform="gpu")
    costs = estimate_costs(Engine(experiment), replace(execution, devices=Devices.of([gpu.device()])))
    compiled = {purpose: each.lower(lowering_platforms=("cuda",)).compile() for purpose, each in costs.programs.items()}
    return {
        "clients": execution.lanes,
        "micro_batch": execution.micro_batch,
        "peak_gb": {purpose: peak_gb(program) for purpose, program in compiled.items()},
        "state_gb": round(costs.state_bytes / 1e9, 2),
        "export_gb": round(costs.export_bytes / 1e9, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--json", type=Path)
    flags, rows = parser.parse_args(), {}
    for method in flags.methods:
        rows[method] = measure(method)
        report(rows, flags.json)
