"""A finished federation learns thirty more classes: on its old backbone, moved to a better one, or redone on that.

python experiments/new_knowledge/new_backbone.py --data CIFAR_100_FOLDER
"""

import argparse
import json
from itertools import product
from pathlib import Path

import numpy as np

import c2prompt_jax as c2

RESULTS = Path(__file__).parents[1] / "results/new_backbone.json"
BETTER = {"name": "facebook/dinov2-small", "image_size": 84}
WAYS = {"stay": ({}, {}), "move": ({}, BETTER), "recompute from the old images": (BETTER, BETTER)}


def accuracies(method: str, seed: int, way: str, data: str | None, workdir: Path) -> list[float]:
    """On the earlier classes and on the new ones."""
    origin = None
    for first_class, backbone in zip((0, 30), WAYS[way], strict=True):
        config = c2.get_config("cifar100_new_backbone", method)
        config.seed, config.data.path, config.origin.workdir = seed, data, origin
        config.backbone.update(backbone)
        config.scenario.first_class = first_class
        stage = way.split()[0] if origin else "better" if backbone else "old"
        origin = str((result := c2.run(config, workdir / f"{method}-{seed}-{stage}")).workdir)
    return np.round(result.accuracy[-1], 4).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="data.path")
    parser.add_argument("--workdir", type=Path, default=Path("runs/new_backbone"))
    flags = parser.parse_args()
    found = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
    for method, way, seed in product(("ridge", "ncm", "c2prompt_plus"), WAYS, range(3)):
        if str(seed) not in (by_seed := found.setdefault(method, {}).setdefault(way, {})):
            by_seed[str(seed)] = accuracies(method, seed, way, flags.data, flags.workdir)
            RESULTS.write_text(json.dumps(found) + "\n")
