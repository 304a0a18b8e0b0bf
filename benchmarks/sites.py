"""Runs methods at three real Flower sites on this machine and as a simulation, and compares results, bytes and time.

python benchmarks/sites.py --json runs/benchmarks/sites.json [--configs config.py:ridge]

The images and the config are those of `make federation`, but under SGD, so that rounding is not amplified.
"""

import argparse
import csv
import json
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import c2prompt_jax as c2
from c2prompt_jax.base.names import split_method
from c2prompt_jax.config import configured

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES / "federation"))

from demo import SITES, write_images  # noqa: E402
from local_federation import APP, LocalFederation  # noqa: E402

CONFIGS = "config.py:ridge", "config.py:fed_lora", "own_rule.py:linear", "config.py:c2prompt_plus", "config.py:c2prompt"
OWN_RULE = """
import config as shared
from confidence_rule import confidence


def get_config(method):
    config = shared.get_config(method)
    config.aggregator.rule = confidence
    return config
"""
FIELDS = {"train.optimizer": "sgd", "train.learning_rate": 0.01}
SHORT = {"c2prompt": {"method.prompt_length": 2, "method.lcdc_epochs": 1}}


def write_table(images: Path) -> Path:
    with (images / "table.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "client", "phase", "split", "label"])
        for path in sorted(each.relative_to(images) for each in images.rglob("*.png")):
            site, phase, split, label, _ = path.parts
            table.writerow([path, site, phase.removeprefix("phase-"), split, label])
    return images / "table.csv"


def update_difference(real: Path, simulated: Path, config: dict) -> float:
    """The largest, over the server's arrays, as a share of how far the simulation has moved that array."""
    from c2prompt_jax.store.workdir import Workdir

    start = c2.Simulation(config).init().method
    ends = (jax.tree.leaves(Workdir(each).checkpoints.restore(start).state) for each in (real, simulated))
    shares = []
    for first, one, other in zip(jax.tree.leaves(start), *ends, strict=True):
        first, one, other = (np.asarray(leaf, float) for leaf in (first, one, other))
        if moved := np.abs(other - first).max(initial=0):
            shares.append(np.abs(one - other).max() / moved)
    return float(max(shares))


def compare(choice: str, federation: LocalFederation, folder: Path) -> dict:
    file, method = split_method(choice)
    fields, real, simulated = FIELDS | SHORT.get(method, {}), folder / f"{method}-real", folder / f"{method}-simulated"
    changes = " ".join(f"{name}={value}" for name, value in fields.items())
    output = federation.run(folder / "app", config=choice, workdir=real, set=changes).communicate()[0]
    if not (real / "results.json").exists():
        raise SystemExit(output)
    table = {"data.path": str(folder / "images/table.csv"), "runtime.quiet": True}
    config = configured(str(folder / "app" / file), method, fields | table)
    reports = json.loads((real / "results.json").read_text()), c2.run(config, simulated).report
    return {
        "config": choice,
        "accuracy": [report["pooled_accuracy"] for report in reports],
        "update_difference": update_difference(real, simulated, config),
        "bytes_in_messages": [
            sum(each["sites"][f"bytes_{way}"] for each in reports[0]["rounds"]) for way in ("up", "down")
        ],
        "bytes_simulated": [reports[1]["bytes"][way] for way in ("up", "down")],
        "round_seconds": [[round(each["seconds"], 2) for each in report["rounds"]] for report in reports],
        "testing_seconds": [round(report["timings"]["testing"], 2) for report in reports],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--configs", nargs="+", default=CONFIGS)
    parser.add_argument("--json", type=Path, required=True)
    flags, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch, LocalFederation(Path(scratch, "flower")) as federation:
        folder = Path(scratch)
        write_images(folder / "images")
        write_table(folder / "images")
        shutil.copytree(APP, folder / "app")
        shutil.copy(EXAMPLES / "confidence_rule.py", folder / "app")
        (folder / "app/own_rule.py").write_text(OWN_RULE)
        for site in SITES:
            federation.register(site)
            federation.start_site(site, folder / "images" / site, folder / "memory" / site)
        for choice in flags.configs:
            rows.append(compare(choice, federation, folder))
            print(json.dumps(rows[-1]), flush=True)
            machine = {"cores": os.cpu_count(), "machine": platform.machine(), "jax": jax.__version__}
            flags.json.parent.mkdir(parents=True, exist_ok=True)
            flags.json.write_text(
                json.dumps({**machine, "pairs": "real, then simulated", "rows": rows}, indent=1) + "\n"
            )


if __name__ == "__main__":
    main()
