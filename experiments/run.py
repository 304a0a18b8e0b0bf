"""Runs sweep files of the study, and keeps each run's results, cut down, in results/. What is there is skipped.

python experiments/run.py experiments/tuning.yaml --data CIFAR_100_FOLDER
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import c2prompt_jax as c2
from c2prompt_jax.base.storage import atomically
from c2prompt_jax.config import flatten
from c2prompt_jax.study.sweep_files import read_grids
from c2prompt_jax.study.sweeps import Cell, Grid, plan_cells

RESULTS = Path(__file__).with_name("results")


def cut_down(results: dict) -> dict:
    """Without the large matrices, and with only the name of the data's folder."""
    config = results["config"]
    data = config["data"] | {"path": config["data"]["path"] and Path(config["data"]["path"]).name}
    return results | {"config": config | {"data": data, "runtime": {}}, "matrices": {}}


def from_another_sweep(cell: Cell) -> dict | None:
    """A run that two sweeps have in common is made once. A folder's name ends in a digest of its config."""
    for file in sorted(RESULTS.glob(f"*/*-{cell.workdir.name.rpartition('-')[2]}/results.json")):
        results = json.loads(file.read_bytes())
        if results["task_known"] or "within_task" in results:
            return results
    return None


def results_of(sweep: str, cell: Cell) -> dict:
    print(cell.workdir.name, flush=True)
    file = RESULTS / sweep / cell.workdir.name / "results.json"
    if not file.exists():
        results = from_another_sweep(cell) or cut_down(c2.run(cell.config, cell.workdir).report)
        with atomically(file) as partial:
            partial.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    return json.loads(file.read_bytes())


def best_trial(sweep: str, trials: Grid, workdir: str) -> tuple[float, dict]:
    """Runs the trials, and gives the highest validation accuracy with the fields that reached it."""
    tried = [results_of(sweep, cell) for cell in plan_cells([trials], workdir)]
    accuracies = [results["validation"]["metrics"]["defined"]["avg"] for results in tried]
    config = flatten(tried[accuracies.index(max(accuracies))]["config"])
    return max(accuracies), trials.fields | {name: config[name] for name in trials.vary}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--data", help="data.path")
    parser.add_argument("--workdir", default="runs/experiments")
    flags = parser.parse_args(arguments)
    for file in flags.files:
        grids = [replace(grid, fields={**grid.fields, "data.path": flags.data}) for grid in read_grids(file)]
        for cell in plan_cells(grids, flags.workdir):
            results_of(file.stem, cell)


if __name__ == "__main__":
    try:
        main()
    except c2.C2PromptError as error:
        raise SystemExit(f"Error: {error}") from None
