"""Run with four virtual devices, as `python -m tests.sharded METHOD:SCENARIO:MODE ...`. Each must agree with one."""

import sys

from tests.colours import colour_config, colours
from tests.toys import assert_agree, play, simulate

if __name__ == "__main__":
    for case in sys.argv[1:]:
        method, scenario, mode = case.split(":")
        shared = {"federation__mode": mode, "train__optimizer": "sgd", "train__learning_rate": 1e-4, "train__epochs": 1}
        states = []
        for layout in {"runtime__devices": 1}, {"runtime__client_shards": 2}:
            engine = simulate(colour_config(method, scenario, **shared, **layout), data=colours())
            states.append(play(engine, 3))
        assert_agree(states[1].method, states[0].method, 1e-3)
        print(case, dict(engine.execution.devices.mesh.shape), engine.evaluate(states[1])["test"]["accuracy"])
