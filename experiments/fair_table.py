"""The fair table: each method's two trials in fair_trials.yaml, and then the better one on the test seeds.

python experiments/fair_table.py --data CIFAR_100_FOLDER [--methods lorm hgp] [--benchmarks incremental]
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from run import best_trial, results_of

import c2prompt_jax as c2
from c2prompt_jax.study.sweep_files import read_grids
from c2prompt_jax.study.sweeps import Grid, plan_cells

STUDY = Path(__file__).parent
TESTS = {
    "incremental": Grid("cifar100_fcil_small", None, (0, 1, 2), {}, {"scenario.beta": 0.05}),
    "overlapping": Grid(STUDY / "configs/overlapping.py", None, (0, 1, 2), {}, {"evaluation.task_free": True}),
}


def trials_by_method(data: str | None) -> Iterator[tuple[str, str, Grid]]:
    """Each benchmark and method, with its trials."""
    for grid in read_grids(STUDY / "fair_trials.yaml"):
        benchmark = Path(grid.config).stem.removesuffix("_validation")
        for method in grid.methods:
            yield benchmark, method, replace(grid, methods=[method], fields={**grid.fields, "data.path": data})


def tests_after(benchmark: str, trials: Grid, workdir: str) -> Grid:
    _, chosen = best_trial("fair_trials", trials, workdir)
    return replace(TESTS[benchmark], methods=trials.methods, fields=TESTS[benchmark].fields | chosen)


def fill_row(benchmark: str, trials: Grid, workdir: str) -> None:
    for cell in plan_cells([tests_after(benchmark, trials, workdir)], workdir):
        results_of("fair_table", cell)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="data.path")
    parser.add_argument("--methods", nargs="+", choices=c2.methods.NAMES, default=c2.methods.NAMES, metavar="METHOD")
    parser.add_argument("--benchmarks", nargs="+", choices=TESTS, default=TESTS)
    parser.add_argument("--workdir", default="runs/experiments")
    flags = parser.parse_args()
    try:
        for benchmark, method, trials in trials_by_method(flags.data):
            if benchmark in flags.benchmarks and method in flags.methods:
                fill_row(benchmark, trials, flags.workdir)
    except c2.C2PromptError as error:
        raise SystemExit(f"Error: {error}") from None
