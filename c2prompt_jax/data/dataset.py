"""A catalogue together with the images that it describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from c2prompt_jax.base.text import find_name
from c2prompt_jax.data.catalogue import Catalogue, Split


@dataclass(frozen=True)
class Encoded:
    """Image files, read one at a time by row."""

    names: Sequence[str]
    read: Callable[[int], bytes]


Images = Encoded | Sequence[Any] | np.ndarray  # In memory, each is a uint8 array or a Pillow image.


@dataclass(frozen=True)
class Dataset:
    catalogue: Catalogue
    images: Images
    own: bool = False  # True for a user's images, which are ordered and checked for duplicates by their pixels.
    layout: str | None = None  # What the images were read from, for messages.


def without_classes(dataset: Dataset, unwanted: Sequence[str]) -> Dataset:
    """The dataset without the `unwanted` classes, each given by its name or its published id."""
    catalogue, images = dataset.catalogue, dataset.images
    names, keys = catalogue.class_names, catalogue.class_keys or ()
    dropped = [
        keys.index(name) if name in keys else find_name(name, names, "class in data.exclude") for name in unwanted
    ]
    classes = np.setdiff1d(np.arange(len(names)), dropped)
    rows: list[int] = np.flatnonzero(
        np.isin(catalogue.labels, classes) | (catalogue.splits == Split.UNLABELLED)
    ).tolist()
    columns: Any = {name: value[rows] for name, value in vars(catalogue).items() if isinstance(value, np.ndarray)}
    columns["labels"] = np.searchsorted(classes, columns["labels"]).clip(max=len(classes) - 1)
    kept_names, kept_keys = (tuple(each[label] for label in classes if each) for each in (names, keys))
    catalogue = replace(catalogue, class_names=kept_names, class_keys=kept_keys or None, **columns)
    if isinstance(images, Encoded):
        kept = Encoded([images.names[row] for row in rows], lambda row: images.read(rows[row]))
        return replace(dataset, catalogue=catalogue, images=kept)
    return replace(dataset, catalogue=catalogue, images=[images[row] for row in rows])
