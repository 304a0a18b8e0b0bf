"""What bfloat16 does: a small run's accuracy when trained in each precision, and its logits in both."""

import argparse
from pathlib import Path

import numpy as np
from common import configured, report

import c2prompt_jax as c2
from c2prompt_jax.config import resolve
from c2prompt_jax.data.sources import open_dataset

CONFIG = str(Path(__file__).parents[1] / "experiments/configs/overlapping_validation.py")
PRECISIONS, SEEDS = ("float32", "bfloat16"), (100, 101, 102)


def compare_logits(workdir: Path, result: c2.Result) -> dict[str, float]:
    settings = resolve(result.report["config"] | {"aggregator": {}})
    dataset = open_dataset(settings.data, settings.runtime)
    images = np.asarray(dataset.images)[np.isin(dataset.catalogue.labels, result.report["tasks"][0]["classes"])]
    full, half = (c2.load(workdir, precision=name).logits(images[-200:], 0) for name in PRECISIONS)
    return {
        "largest_logit": float(np.abs(full).max()),
        "largest_logit_difference": float(np.abs(half - full).max()),
        "rms_logit_difference": float(np.sqrt(np.square(half - full).mean())),
        "same_prediction": float((half.argmax(1) == full.argmax(1)).mean()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--data", help="CIFAR-100's folder")
    parser.add_argument("--workdir", type=Path, default=Path("runs/precision"), help="where the runs resume")
    flags = parser.parse_args()
    averages: dict[str, list[float]] = {name: [] for name in PRECISIONS}
    for precision in PRECISIONS:
        for seed in SEEDS:
            fields = {"data.path": flags.data, "runtime.precision": precision, "seed": seed}
            workdir = flags.workdir / f"{precision}-{seed}"
            result = c2.run(configured(CONFIG, "powder", fields), workdir)
            averages[precision].append(result.report["validation"]["metrics"]["defined"]["avg"])
    report({"seeds": SEEDS, "validation_avg": averages, **compare_logits(workdir, result)}, flags.json)
