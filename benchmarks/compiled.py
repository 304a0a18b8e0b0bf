"""Compiles `imagenet_r`'s training steps for GPUs that need not be present, and reports what the programs cost.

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
from gpus import GPUS, Gpu, kernels_of, seconds_of, shares_of_time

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


def measure(gpu: Gpu, step: str, fields: dict[str, str], hlo: Path | None) -> dict[str, object]:
    method, purpose = STEPS[step]
    # One phase has as many images in play as any other: 480 at each client, stored at up to 448 px.
    settings = {"backbone.name": "random:vit_b16", "scenario.phases": 1, "scenario.share": 1.0, "runtime.unroll": True}
    settings |= {"runtime.memory_gb": gpu.memory_gb, "runtime.precision": gpu.precision}
    experiment = prepare_experiment(
        resolve(configured("imagenet_r", method, settings | fields)), generated(200, 24, 1, 32)
    )
    experiment.data.__dict__["training_images"] = experiment.data.training_images._replace(shape=(448, 448))
    execution = choose_execution(experiment.workload(experiment.data.plan), experiment.settings.runtime, platform="gpu")
    is_fused = gpu.capability >= (8, 0) and experiment.settings.runtime.attention != "plain"
    execution = replace(execution, devices=Devices.of([gpu.device()]), attention=Kernel("gpu" if is_fused else None))
    program = estimate_costs(Engine(experiment), execution).programs[purpose]

    started = time.process_time()
    compiled = program.lower(lowering_platforms=("cuda",)).compile()
    compile_seconds, memory = time.process_time() - started, compiled.memory_analysis()
    if hlo:
        hlo.write_text(compiled.as_text())
    kernels, images = kernels_of(compiled.as_text(), gpu), execution.lanes * execution.micro_batch
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    return {
        "attention": "fused" if is_fused else "plain",
        "clients": execution.lanes,
        "micro_batch": execution.micro_batch,
        "kernels": len(kernels),
        "mb_per_image": round(sum(kernel.bytes for kernel in kernels) / images / 1e6),
        "modelled_images_per_second": round(images / seconds_of(kernels)),
        "shares_of_time": shares_of_time(kernels),
        "peak_gb": round(peak / 1e9, 2),
        "compile_cpu_seconds": round(compile_seconds),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--hlo", type=Path, help="where to keep the first program's optimised text")
    parser.add_argument("--json", type=Path)
    flags = parser.parse_args()
    chosen, cases = dict(field.split("=", 1) for field in flags.set), [(g, s) for g in flags.gpus for s in flags.steps]
    rows = {f"{g}, {s}": measure(GPUS[g], s, chosen, flags.hlo if (g, s) == cases[0] else None) for g, s in cases}
    report(rows, flags.json)
