"""Run with four virtual devices, as `python -m tests.sharded METHOD:SCENARIO:MODE ...`. Each must agree with one."""

import sys

import jax
import numpy as np

from tests.colours import colour_config, colours
from tests.toys import assert_agree, assert_updates_agree, play_for_updates, simulate

ROUNDS = 3  # The last is in the second phase, whose slots are drawn beside trained and mixed ones.


def without_infinity(leaf):
    """That is the priority of an empty place for an exemplar."""
    return np.where(np.isposinf(leaf), -1, leaf)


def compare_layouts(method, scenario, mode):
    shared = {"federation__mode": mode, "train__optimizer": "sgd", "train__learning_rate": 0.15, "train__epochs": 1}
    if "encoder_learning_rate" in colour_config(method).method:
        shared["method__encoder_learning_rate"] = None
    if method == "fed_mos":
        shared |= {"method__adapter_scale": 2.0, "train__schedule": "constant"}  # Otherwise "down" hardly moves.
    if method == "c2prompt":
        shared["method__lcdc"] = False  # Its tokens are trained by Adam, which amplifies rounding.
        shared["method__tau"] = 100.0  # Aggregation then leaves the components linearly dependent.
    one, four = (
        simulate(colour_config(method, scenario, **shared, **layout), data=colours())
        for layout in ({"runtime__devices": 1}, {"runtime__client_shards": 2})
    )
    (expected, expected_updates), (found, updates) = (play_for_updates(engine, ROUNDS) for engine in (one, four))
    if one.server.method.trains:
        assert_updates_agree(updates, expected_updates)
    assert_agree(*(jax.tree.map(without_infinity, (each.method, each.clients)) for each in (found, expected)), 1e-3)
    assert four.evaluate(found) == one.evaluate(expected)
    return dict(four.execution.devices.mesh.shape)


if __name__ == "__main__":
    for case in sys.argv[1:]:
        print(case, compare_layouts(*case.split(":")))
