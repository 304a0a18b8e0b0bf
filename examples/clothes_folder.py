"""Writes some of the Fashion-MNIST images that come with the package as clothes/CLASS/IMAGE.png, for the tutorial."""

from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
IMAGES_PER_CLASS = 40

with resources.files("c2prompt_jax.data").joinpath("fashion_mnist/subset.npz").open("rb") as file:
    subset = dict(np.load(file))
for label, name in enumerate(CLASSES):
    (folder := Path("clothes", name)).mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(subset["images"][subset["labels"] == label][:IMAGES_PER_CLASS]):
        Image.fromarray(pixels).save(folder / f"{index}.png")
print(f"Wrote {IMAGES_PER_CLASS * len(CLASSES)} images to clothes/")
