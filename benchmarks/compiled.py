"""Compiles the paper's training steps for GPUs that need not be present, and reports what the programs cost.

It needs `pip install --no-deps jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12`, the first two as new as JAX.
Images a second come from a model of the GPU, which serves to compare programs and is no measurement.
"""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0 " + os.getenv("XLA_FLAGS", "")

from common import configured, generated, report
from gpus import GPUS, kernels_of, seconds_of, shares_of_time

from c2prompt_jax.backbone.attention import Kernel
from c2prompt_jax.backends.vmap.mesh import Devices
from c2prompt_jax.backends.vmap.planner import choose_execution
from c2prompt_jax.config import resolve
from c2prompt_jax.runner.costs import estimate_costs
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import prepare_experiment

STEPS = {
    "powder": ("powder", "training"),
    "c2prompt": ("c2prompt", "training"),
    "compensation": ("c2prompt", "compensation"),
}


# Classes, the training images that a task takes of each, and the stored side of an image.
SIZES = {"imagenet_r": (200, 24, 448), "domainnet": (345, 24, 448), "cifar100": (100, 100, 32)}
# A GPU, a config, a step, and the clients at a time if they are not left to the planner.
CASES = {
    "h100-powder-2": ("h100", "imagenet_r", "powder", 2),
    **{f"{gpu}-{step}": (gpu, "imagenet_r", step, None) for gpu in GPUS for step in STEPS},
    **{f"t4-{config}": ("t4", config, "c2prompt", None) for config in ("domainnet", "cifar100")},
}


def peak_gb(compiled) -> float:
    memory = compiled.memory_analysis()
    return round((memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e9, 2)


def measure(case: str, fields: dict[str, str], hlo: Path | None) -> dict[str, object]:
    name, config, step, clients = CASES[case]
    gpu, (method, purpose), (classes, per_task, side) = GPUS[name], STEPS[step], SIZES[config]
    # One phase has as many images in play as any other, and the pool of slots is a few megabytes.
    chosen = {
        "backbone.name": "random:vit_b16",
        "scenario.phases": 1,
        "scenario.share": 1.0,
        "scenario.slicing": "by_phase",
    }
    chosen |= {"runtime.memory_gb": gpu.memory_gb, "runtime.precision": gpu.precision, "runtime.unroll": True}
    settings = resolve(configured(config, method, chosen | {"runtime.client_chunk": clients} | fields))
    experiment = prepare_experiment(settings, generated(classes, per_task, 1, 32))
    experiment.data.__dict__["training_images"] = experiment.data.training_images._replace(shape=(side, side))
    execution = choose_execution(experiment.workload(experiment.data.plan), experiment.settings.runtime, platform="gpu")
    is_fused = gpu.capability >= (8, 0) and experiment.settings.runtime.attention != "plain"
    kernel = Kernel("gpu" if is_fused else None)
    execution = replace(execution, devices=Devices.of([gpu.device()]), attention=kernel, pads_to_variant=True)
    engine = Engine(experiment)
    with gpu.targeted():
        program = estimate_costs(engine, execution).programs[purpose]
        started = time.process_time()
        compiled = program.lower(lowering_platforms=("cuda",)).compile()
    compile_seconds = time.process_time() - started
    if hlo:
        hlo.write_text(compiled.as_text())
    kernels, images = kernels_of(compiled.as_text(), gpu), execution.lanes * execution.micro_batch
    return {
        "attention": "fused" if is_fused else "plain",
        "clients": execution.lanes,
        "micro_batch": execution.micro_batch,
        "kernels": len(kernels),
        "mb_per_image": round(sum(kernel.bytes for kernel in kernels) / images / 1e6),
        "modelled_images_per_second": round(images / seconds_of(kernels)),
        "shares_of_time": shares_of_time(kernels),
        "peak_gb": peak_gb(compiled),
        "compile_cpu_seconds": round(compile_seconds),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--hlo", type=Path, help="where to keep the first program's optimised text")
    parser.add_argument("--json", type=Path)
    flags = parser.parse_args()
    fields, rows = dict(field.split("=", 1) for field in flags.set), {}
    for case in flags.cases:
        rows[case] = measure(case, fields, None if rows else flags.hlo)
    report(rows, flags.json)
