"""Time, memory and checkpoint size of C²Prompt on the tiny backbone, as clients and phases grow."""

import argparse
import multiprocessing
import resource
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import configured, generated, report

import c2prompt_jax as c2

CLIENTS = (50, 150, 500)


def measure(clients: int, phases: int, rounds: int) -> dict[str, Any]:
    fields = {
        "backbone.name": "random:tiny",
        "backbone.image_size": 16,
        "scenario.clients": clients,
        "scenario.phases": phases,
        "scenario.rounds_per_phase": rounds,
        "scenario.share": 0.02,
        "scenario.slicing": "by_phase",
        "train.epochs": 2,
        "evaluation.task_free": False,
        "method.lcdc_epochs": 1,
    }
    with tempfile.TemporaryDirectory() as workdir:
        results = c2.run(
            configured("cifar100_small", "c2prompt", fields), workdir, data=generated(100, 100, 1, 16)
        ).report
        latest = max((Path(workdir) / "checkpoints").iterdir())
        checkpoint = sum(file.stat().st_size for file in latest.rglob("*") if file.is_file())
    # The first round compiles, and one that starts a phase also computes signatures and relations.
    plain = [entry for entry in results["rounds"][1:] if entry["round"] % rounds]
    return {
        "clients": clients,
        "phases": phases,
        "tasks": len(results["tasks"]),
        "local_training_ms_per_client": 1000
        * np.median([entry["seconds_by_purpose"]["training"] for entry in plain])
        / clients,
        "round_ms_per_client": 1000 * np.median([entry["seconds"] for entry in plain]) / clients,
        "last_phase_start_seconds": results["rounds"][-rounds]["seconds"],
        "seconds": results["timings"],
        "peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        "checkpoint_mb": checkpoint / 1e6,
    }


def plot(runs: list[dict[str, Any]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    time, memory = figure.subplots(1, 2)
    lines = {
        time: {"whole round": ("round_ms_per_client", 1), "local training": ("local_training_ms_per_client", 1)},
        memory: {"peak memory": ("peak_memory_gb", 1), "checkpoint": ("checkpoint_mb", 1e-3)},
    }
    for axes, unit in (time, "ms per client"), (memory, "GB"):
        for label, (key, scale) in lines[axes].items():
            axes.plot(CLIENTS, [run[key] * scale for run in runs], "o-", label=label)
        axes.set(xlabel="clients", ylabel=unit, xticks=CLIENTS, ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.legend(frameon=False)
    figure.savefig(file, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    flags = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_processes:
        runs = fresh_processes.starmap(measure, [*((clients, 2, 3) for clients in CLIENTS), (5, 50, 2)], chunksize=1)
    report({"runs": runs}, flags.json)
    if flags.plot:
        plot(runs[:-1], flags.plot)
