"""The traffic and parameters of the prompting and frozen methods at the size of `imagenet_r`, counted on shapes."""

import argparse
from pathlib import Path

from common import configured, generated, report

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.shapes import ShapesBackend
from c2prompt_jax.base.names import METHOD_FOLDERS
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.results import parameters_of


def count(method: str) -> dict[str, int]:
    config = configured("imagenet_r", method, {"backbone.name": "random:vit_b16", "backbone.image_size": 16})
    engine, journal = Engine.of(config, data=generated(200, 5, 1, 16)), Journal()
    state, backend = engine.init(), ShapesBackend(engine.federation)
    for _ in range(engine.rounds):
        state, _ = engine.server.play(state, backend, journal)
    return {"bytes_up": journal.bytes_up, "bytes_down": journal.bytes_down, **parameters_of(engine.server)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    file = parser.parse_args().json
    report({name: count(name) for name, folder in METHOD_FOLDERS.items() if folder in ("prompting", "frozen")}, file)
