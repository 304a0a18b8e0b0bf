"""Compares two ways to fit Powder and C²Prompt to the class-incremental protocol, on validation images only."""

import argparse
from pathlib import Path

from common import configured, report

import c2prompt_jax as c2

# The method, its prompt length, β and the seed.
TRIALS = [
    ("powder", 8, 0.5, 1),
    ("powder", 8, 0.05, 2),
    ("powder", 2, 0.5, 1),
    ("powder", 2, 0.05, 2),
    ("c2prompt", 2, 0.05, 2),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--data", help="CIFAR-100's folder")
    flags = parser.parse_args()
    rows = []
    for method, length, beta, seed in TRIALS:
        for slots in ("per_client", "per_task"):
            fields = {"data.path": flags.data, "data.validation_share": 0.2, "scenario.max_test_per_class": 16}
            fields |= {"seed": seed, "scenario.beta": beta, "method.slots": slots, "method.prompt_length": length}
            result = c2.run(configured("cifar100_fcil_small", method, fields)).report
            validation = result["validation"]["metrics"]["defined"]
            rows.append(
                {"method": method, "prompt_length": length, "beta": beta, "seed": seed, "slots": slots}
                | {"validation_faa": validation["avg"], "validation_aia": validation["aia"], "bytes": result["bytes"]}
            )
            report({"runs": rows}, flags.json)
