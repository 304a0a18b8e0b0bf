"""Cuts the quickstart's images from Fashion-MNIST: the first of each class, from the official train and test files.

apt-get install dataset-fashion-mnist
python scripts/cut_fashion_mnist.py /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np

TARGET = Path(__file__).parent.parent / "c2prompt_jax/data/fashion_mnist/subset.npz"
PER_CLASS = {"train": 60, "t10k": 30}


def first_of_each_class(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    labels = np.frombuffer(gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    images = np.frombuffer(
        gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    rows = np.concatenate([np.flatnonzero(labels == label)[: PER_CLASS[split]] for label in range(10)])
    return images.reshape(-1, 28, 28)[rows], labels[rows]


if __name__ == "__main__":
    images, labels = zip(*(first_of_each_class(Path(sys.argv[1]), split) for split in PER_CLASS), strict=True)
    is_test = np.repeat([False, True], [len(part) for part in labels])
    np.savez_compressed(TARGET, images=np.concatenate(images), labels=np.concatenate(labels), is_test=is_test)
