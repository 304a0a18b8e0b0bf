"""NumPy's .npz, as MedMNIST and Keras have it: an array of images and one of labels for each split."""

import io
import re
from collections.abc import Callable

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import DataSettings
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.files import READ_ERRORS
from c2prompt_jax.data.own.arrays import as_image_list, as_text
from c2prompt_jax.data.own.columns import stated_columns
from c2prompt_jax.data.own.listing import Listing, joined
from c2prompt_jax.data.splits import split_named, without_split

_USUAL = {
    "path": ("images", "image", "imgs", "img", "x", "data"),
    "label": ("labels", "label", "y", "targets", "target"),
}


def read(content: Callable[[], bytes], source: str, settings: DataSettings) -> Listing:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content()), allow_pickle=False) as stored:
            return _listing(stored, source, stated_columns(settings))
    except C2PromptError:
        raise
    except (*READ_ERRORS, ValueError) as error:
        raise C2PromptError(
            f"Cannot read {source} ({error}). It needs plain arrays: pickled objects are never opened."
        ) from error


def _listing(stored: np.lib.npyio.NpzFile, source: str, stated: dict[str, str]) -> Listing:
    def bare(name: str) -> str:
        return re.sub(r"[\W_]", "", without_split(name))

    def by_split(role: str) -> dict[Split, str]:
        wanted = [bare(stated[role])] if role in stated else _USUAL[role]
        found = {name: split_named(name) for name in stored.files if bare(name) in wanted}
        return {Split.UNDECIDED if split is None else split: name for name, split in found.items()}

    images, labels = by_split("path"), by_split("label")
    if not images.keys() & labels.keys():
        raise C2PromptError(
            f"{source} has the arrays {some(stored.files, 20)}. It needs images and labels, or train_images, "
            "train_labels and so on. For other names, set data.columns=path=NAME,label=NAME."
        )
    listings = []
    for split, name in sorted(images.items()):
        pixels = as_image_list(stored[name], f"{name} in {source}")
        given = _labels(stored[labels[split]], labels[split], len(pixels)) if split in labels else [""] * len(pixels)
        names = [f"{name}[{row}]" for row in range(len(pixels))]
        listings.append(Listing(source, names, pixels, given, [split] * len(pixels), side_files=(source,)))
    if not any(each.names for each in listings):
        raise C2PromptError(f"{source} has no images.")
    return joined(listings, source)


def _labels(array: np.ndarray, name: str, count: int) -> list[str]:
    if array.ndim == 2 and array.shape[1] > 1:
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise C2PromptError(
                f"{name} has {array.shape[1]} columns that are not one-hot, but an image has one class."
            )
        array = array.argmax(1)
    return as_text(array, name, count)
