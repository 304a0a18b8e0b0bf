"""A user's images, sorted into folders by class, and perhaps by split above that."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from c2prompt_jax.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset, Encoded
from c2prompt_jax.data.files import Files, open_files
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.messages import note, some
from c2prompt_jax.text import canonical, enumerate_names, tidy

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("test", "testing"), Split.TEST),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Split.VALIDATION),
}


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def as_images(files: Files, names: Sequence[str]) -> Encoded:
    def read(row: int) -> bytes:
        if names[row] not in files:
            raise FileNotFoundError("no such file")
        return files[names[row]]()

    return Encoded(names, read)


def classes_of(names: Sequence[str], source: object) -> tuple[tuple[str, ...], np.ndarray]:
    """Class names and labels from the name that each image is filed under."""
    class_names, labels = enumerate_names(names)
    if len(class_names) < 2:
        raise C2PromptError(f"{source} has images of only one class ({class_names[0]}), and at least 2 are needed.")
    if respelled := {tidy(name) for name in set(names)} - set(class_names):
        note(f"Class names that differ only in letter case count as one: {some(sorted(respelled))}.")
    return class_names, labels


def settle_splits(splits: Sequence[Split], source: object) -> np.ndarray:
    """Validation images alone serve as test images, and training images alone are still to be split."""
    stated, given = np.array(splits), set(splits)
    if given <= {Split.TRAIN, Split.UNDECIDED}:
        return np.full(len(stated), Split.UNDECIDED)
    if Split.TRAIN not in given:
        raise C2PromptError(f"{source} has test or validation images, but none for training.")
    return stated if Split.TEST in given else np.minimum(stated, Split.TEST)


def read(path: Path, cache: Path) -> Dataset:
    files = open_files(path, cache)
    folders = _image_folders(files, path)
    placed = {name: parts for name, parts in folders.items() if parts[1:] and canonical(parts[0]) in SPLIT_NAMES}
    splits = [SPLIT_NAMES[canonical(parts[0])] for parts in placed.values()]
    classes = [parts[1] for parts in placed.values()]
    if Split.TRAIN not in splits:  # Which leaves room for a class that is called "train".
        placed, splits, classes = folders, [Split.UNDECIDED] * len(folders), [parts[0] for parts in folders.values()]
    _report_skipped(files, placed)
    class_names, labels = classes_of(classes, path)
    return Dataset(
        Catalogue(class_names, labels, settle_splits(splits, path)), as_images(files, list(placed)), own=True
    )


def _image_folders(files: Files, path: Path) -> dict[str, tuple[str, ...]]:
    """The folders above each image, less those that only wrap the whole dataset."""
    folders = {name: PurePosixPath(name).parts[:-1] for name in files if is_image(name) and "/" in name}
    if not folders:
        raise C2PromptError(
            f"{path} has no images in folders. data.path needs <class>/<image>, or train/<class>/<image> with test/ "
            f"or val/, or a CSV of path and label. Images end in {', '.join(EXTENSIONS)}."
        )
    while len({parts[0] for parts in folders.values()}) == 1 and any(parts[1:] for parts in folders.values()):
        folders = {name: parts[1:] for name, parts in folders.items() if parts[1:]}
    return folders


def _report_skipped(files: Files, used: dict[str, tuple[str, ...]]) -> None:
    if skipped := [name for name in files if name not in used]:
        note(f"Skipped {len(skipped)} files that are not images in a class folder: {some(skipped)}.")
