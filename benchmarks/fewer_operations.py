"""Training images a second with each setting for fewer operations alone, on the step of `throughput.py`."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import report
from throughput import EPOCHS, Engine, seconds

SETTINGS = {
    "exact": {},
    "fixed_crops=2": {"train.fixed_crops": 2},
    "query_view=test": {"train.query_view": "test"},
    "patch_dropout=0.5": {"train.patch_dropout": 0.5},
}


def rate_with(fields: dict, flags: argparse.Namespace) -> Callable[[], float]:
    keeps_views = "train.fixed_crops" in fields  # Only then does an epoch's cost depend on how many there are.
    engine = Engine("powder", "crop", EPOCHS if keeps_views else 2, flags, **fields)
    state = engine.start()
    engine.round(state)
    if keeps_views:
        return lambda: engine.rate_with_refills(state)
    return lambda: engine.image_steps / seconds(lambda: engine.round(state))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--clients", type=int, default=2)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--backbone", default="random:vit_b16")
    flags = parser.parse_args()
    rates = {name: rate_with(fields, flags) for name, fields in SETTINGS.items()}
    turns = [{name: measure() for name, measure in rates.items()} for _ in range(flags.repeats)]
    samples = {name: [turn[name] for turn in turns] for name in rates}
    measured = {
        "images_per_second": {name: float(np.median(values)) for name, values in samples.items()},
        "spread": {name: [min(values), max(values)] for name, values in samples.items()},
    }
    report(measured, flags.json)
