"""Time and peak memory of preparing a folder of 500 x 375 JPEG files for 224 px with random crops, at two sizes."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from common import configured, report
from PIL import Image

from c2prompt_jax.config import resolve
from c2prompt_jax.runner.experiment import prepare_data


def measure(count: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(count):
            file = Path(scratch, "images", str(index % 20), f"{index}.jpg")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (38, 50, 3), np.uint8)).resize((500, 375), 2).save(file)
        fields = {"data.path": f"{scratch}/images", "runtime.cache_dir": f"{scratch}/cache"}
        settings = resolve(
            configured("folder", "c2prompt", fields | {"backbone.image_size": 224, "train.augment": "crop"})
        )
        measured: dict[str, float] = {"images": count}
        for name in ("seconds", "seconds_when_cached"):
            started = time.perf_counter()
            prepare_data(settings)
            measured[name] = time.perf_counter() - started
    return measured | {"peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_processes:
        report({"runs": fresh_processes.map(measure, [400, 4000], chunksize=1)}, parser.parse_args().json)
