"""The small part of Fashion-MNIST that the package carries. `scripts/cut_fashion_mnist.py` made it."""

from importlib import resources

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import DataSettings, RuntimeSettings
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset

CLASS_NAMES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
CLASS_COUNT = len(CLASS_NAMES)


def read(settings: DataSettings, runtime: RuntimeSettings) -> Dataset:
    if settings.path is not None:
        raise C2PromptError(
            "data.path is set, but data.name is fashion_mnist_small, which comes with the package. "
            "For your own images use --config=folder, or set data.name=folder."
        )
    with resources.files(__package__).joinpath("fashion_mnist/subset.npz").open("rb") as file, np.load(file) as subset:
        splits = np.where(subset["is_test"], Split.TEST, Split.TRAIN)
        return Dataset(Catalogue(CLASS_NAMES, subset["labels"].astype(int), splits), subset["images"])
