"""Three sites on this machine learn Fashion-MNIST clothes in two phases, as real Flower processes.

    make federation

Each site gets a folder of its own images. `app/` is the Flower app, to copy for a real federation.
The same command resumes an interrupted run.
"""

import argparse
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np
from local_federation import LocalFederation
from PIL import Image

CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
SITES = {  # The classes of each phase.
    "north": [(0, 1, 2, 3), (5, 6, 7)],
    "south": [(1, 2, 4), (6, 7, 8, 9)],
    "west": [(0, 3, 4), (5, 8, 9)],
}
IMAGES = {"train": 30, "test": 10}  # Of a class, at a site.


def write_images(folder):
    """Writes SITE/phase-N/SPLIT/CLASS/IMAGE.png. No two sites have the same image."""
    with resources.files("c2prompt_jax.data").joinpath("fashion_mnist/subset.npz").open("rb") as file:
        subset = dict(np.load(file))
    for split, count in IMAGES.items():
        in_split = subset["is_test"] == (split == "test")
        unused = [np.flatnonzero(in_split & (subset["labels"] == label)).tolist() for label in range(len(CLASSES))]
        for site, phases in SITES.items():
            for phase, labels in enumerate(phases):
                for label in labels:
                    place = folder / site / f"phase-{phase}" / split / CLASSES[label]
                    place.mkdir(parents=True, exist_ok=True)
                    for row in (unused[label].pop() for _ in range(count)):
                        Image.fromarray(subset["images"][row]).save(place / f"{row}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", default="c2prompt_plus")
    parser.add_argument("--secure-aggregation", action="store_true", help="for a method that only sums, such as ridge")
    parser.add_argument("--folder", type=Path, default=Path("runs/federation"), help="for the sites and the results")
    flags = parser.parse_args()
    write_images(flags.folder / "images")
    workdir = flags.folder / (flags.method + "-secure" * flags.secure_aggregation)

    with tempfile.TemporaryDirectory() as keys, LocalFederation(keys) as federation:
        for site in SITES:
            print(f"Starting the site {site}, on {flags.folder / 'images' / site}", flush=True)
            federation.register(site)
            federation.start_site(site, flags.folder / "images" / site, flags.folder / "memory" / site)
        options = {"config": f"config.py:{flags.method}", "secure_aggregation": flags.secure_aggregation}
        for line in federation.run(workdir=workdir, **options).stdout:
            print(line, end="", flush=True)
    if not (workdir / "results.json").exists():
        raise SystemExit("The run did not finish.")
    print(f"Next: c2prompt report {workdir}, or c2prompt predict {workdir} IMAGE")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. The same command goes on from the last finished round.") from None
