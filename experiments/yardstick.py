"""The larger comparison: the trials of yardstick_trials.yaml, five test seeds of the finalists, and the ablation.

python experiments/yardstick.py --data CIFAR_100_FOLDER
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from run import best_trial, results_of

import c2prompt_jax as c2
from c2prompt_jax.study.sweep_files import read_grids
from c2prompt_jax.study.sweeps import Grid, plan_cells

OURS, RIVALS_IN_THE_FINAL = "lora_lda", 2
TEST_SEEDS = (0, 1, 2, 3, 4)
ABLATION = {"method.lcdc": [True, False], "method.cpa": [True, False]}


def best_settings(trials: list[Grid], workdir: str) -> dict[str, dict]:
    """The fields of each method's best trial, with the most accurate method first."""
    tried = [
        (*best_trial("yardstick_trials", replace(grid, methods=[method]), workdir), method)
        for grid in trials
        for method in grid.methods
    ]
    best = {}
    for _, fields, method in sorted(tried, key=lambda trial: -trial[0]):
        best.setdefault(method, fields)
    return best


def compare(trials_file: Path, data: str | None, workdir: str) -> None:
    """A benchmark `NAME.py` has its trials on `NAME_validation.py`. One with trials of c2prompt gets the ablation."""
    by_benchmark = defaultdict(list)
    for grid in read_grids(trials_file):
        config = Path(grid.config)
        benchmark = config.with_stem(config.stem.removesuffix("_validation"))
        by_benchmark[benchmark].append(replace(grid, fields={**grid.fields, "data.path": data}))
    for benchmark, trials in by_benchmark.items():
        best = best_settings(trials, workdir)
        rivals = [method for method in best if method != OURS][:RIVALS_IN_THE_FINAL]
        finals = [Grid(benchmark, [method], TEST_SEEDS, {}, best[method]) for method in (OURS, *rivals)]
        for cell in plan_cells(finals, workdir):
            results_of("yardstick", cell)
        if "c2prompt" in best:
            for cell in plan_cells([Grid(benchmark, ["c2prompt"], TEST_SEEDS, ABLATION, best["c2prompt"])], workdir):
                results_of("yardstick_ablation", cell)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="data.path")
    parser.add_argument("--workdir", default="runs/experiments")
    flags = parser.parse_args()
    try:
        compare(Path(__file__).with_name("yardstick_trials.yaml"), flags.data, flags.workdir)
    except c2.C2PromptError as error:
        raise SystemExit(f"Error: {error}") from None
