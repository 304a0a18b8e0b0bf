"""The images of one real site. Unlike a whole dataset, they may be of one class, or have no labels at all."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note, some
from c2prompt_jax.base.settings import DataSettings
from c2prompt_jax.base.text import canonical
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset, without_classes
from c2prompt_jax.data.decoding import is_image
from c2prompt_jax.data.files import Files, existing, is_clutter, open_files
from c2prompt_jax.data.own import folders, layouts
from c2prompt_jax.data.own.listing import Listing, to_dataset
from c2prompt_jax.data.splits import split_named

_PHASE_FOLDER = re.compile(r"phase[ _-]*([0-9]{1,9})")


def read(path: str, settings: DataSettings, cache: Path) -> list[Dataset]:
    """One dataset, or one for each of the folders `phase-0`, `phase-1` and so on."""
    return [_read_one(each, phase, settings, cache) for phase, each in _by_phase(existing(path)).items()]


def _by_phase(path: Path) -> dict[int | None, Path]:
    inside = (
        [each for each in sorted(path.iterdir()) if each.is_dir() and not is_clutter(each.name)]
        if path.is_dir()
        else []
    )
    numbers = {each: int(match[1]) for each in inside if (match := _PHASE_FOLDER.fullmatch(canonical(each.name)))}
    if not numbers:
        return {None: path}
    if len(set(numbers.values())) < len(numbers):
        raise C2PromptError(f"{path} has several folders for one phase: {some(each.name for each in numbers)}.")
    if others := [each.name for each in inside if each not in numbers]:
        note(f"{path} has folders named by phase, so its other folders are left out: {some(others)}.")
    return {numbers[each]: each for each in sorted(numbers, key=numbers.__getitem__)}


def _read_one(path: Path, phase: int | None, settings: DataSettings, cache: Path) -> Dataset:
    try:
        listing = layouts.read(path, settings, by_domain=False, cache=cache)
    except folders.NoClassFoldersError:
        if (found := _of_at_most_one_class(open_files(path, cache))) is None:
            raise
        listing = found
    if {split_named(name.partition("/")[0]) for name in listing.names} == {Split.TEST}:  # Not a mere wrapper.
        listing = replace(listing, splits=[Split.TEST] * len(listing.names))
    count = len(listing.names)
    listing = replace(listing, clients=["here"] * count, phases=listing.phases if phase is None else [phase] * count)
    if not any(listing.labels):
        phases = None if listing.phases is None else np.array(listing.phases)
        catalogue = Catalogue((), np.zeros(count, int), np.full(count, Split.UNLABELLED), phases=phases)
        return Dataset(catalogue, listing.stored_images, own=True)
    dataset = to_dataset(listing, settings, is_one_site=True)
    here = set(map(canonical, dataset.catalogue.class_names))
    unwanted = [name for name in settings.exclude if canonical(name) in here]
    if len(set(map(canonical, unwanted))) == len(here):
        raise C2PromptError(f"data.exclude leaves no class of {path}. Move that folder away.")
    return without_classes(dataset, unwanted) if unwanted else dataset


def _of_at_most_one_class(files: Files) -> Listing | None:
    """An image's class is the folder that it is in, unless that is named for a split or simply for images."""
    names, labels, splits = [name for name in files if is_image(name)], [], []
    for name in names:
        above = [part for part in name.split("/")[:-1] if canonical(part) not in folders.IMAGE_FOLDERS]
        stated = [split for part in above if (split := split_named(part)) is not None]
        splits.append(stated[0] if stated else Split.UNDECIDED)
        labels.append(above[-1] if above and split_named(above[-1]) is None else "")
    trained = {label for label, split in zip(labels, splits, strict=True) if split in (Split.TRAIN, Split.UNDECIDED)}
    if not names or len(set(map(canonical, trained))) > 1:
        return None
    return Listing("its folders", names, [files[name] for name in names], labels, splits, labels_are_cells=False)
