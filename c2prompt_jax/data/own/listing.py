"""The one table that every layout is read into, and how it becomes a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note, some
from c2prompt_jax.base.settings import DataSettings
from c2prompt_jax.base.text import enumerate_names, readable
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset, Encoded, Images
from c2prompt_jax.data.own.labels import at_unlabelled_owner, classes_of, missing, same_value
from c2prompt_jax.data.splits import settle_splits

_COLUMNS = ("names", "images", "labels", "splits", "groups", "clients", "phases", "domains")


@dataclass(frozen=True)
class Listing:
    """A user's images with their labels and other columns. Each column has an entry for every image."""

    layout: str  # Completes "Read 30 images of 3 classes from ...".
    names: list[str]
    images: list[Any]  # Functions that give a file's bytes, or else pixels.
    labels: list[str]  # Empty for an image without one.
    splits: list[Split]
    groups: list[str] | None = None
    clients: list[str] | None = None
    phases: list[int] | None = None
    domains: list[str] | None = None
    class_names: dict[str, str] | None = None  # If labels are ids: each id's name, in the order of the classes.
    labels_are_cells: bool = True  # In a table's cell, NA and the like mean no label. A folder named NA is a class.
    side_files: tuple[str, ...] = ()  # Files other than images that are not to be reported as skipped.
    doubts: list[str] = field(default_factory=list)  # Notes to the user about what the reader had to guess.

    def only(self, rows: Sequence[int]) -> "Listing":
        columns: dict[str, Any] = {name: getattr(self, name) for name in _COLUMNS}
        columns = {name: column and [column[row] for row in rows] for name, column in columns.items()}
        return replace(self, **columns)

    @property
    def stored_images(self) -> Images:
        images = self.images
        return Encoded(self.names, lambda row: images[row]()) if callable(images[0]) else images


def joined(listings: Sequence[Listing], layout: str) -> Listing:
    """Concatenates listings. The labelled ones must have the same columns, except that groups may be left out."""
    listings = [each for each in listings if each.names]
    if any(each.groups for each in listings):
        listings = [replace(each, groups=each.groups or [""] * len(each.names)) for each in listings]
    columns: dict[str, Any] = {}
    for name in _COLUMNS:
        parts = [getattr(each, name) for each in listings]
        labelled = [part for part, each in zip(parts, listings, strict=True) if any(each.labels)]
        if any(labelled) and not all(labelled):
            raise C2PromptError(f"Only some of {layout} have a column of {name}. Give it in all, or in none.")
        filled = (part or [None] * len(each.names) for part, each in zip(parts, listings, strict=True))
        columns[name] = [cell for part in filled for cell in part] if any(labelled) or all(parts) else None
    side_files = tuple(name for each in listings for name in each.side_files)
    doubts = [doubt for each in listings for doubt in each.doubts]
    return replace(listings[0], layout=layout, side_files=side_files, doubts=doubts, **columns)


def to_dataset(listing: Listing, settings: DataSettings, is_one_site: bool = False) -> Dataset:
    """The data of one site among several need not have any image to train on."""
    for doubt in listing.doubts:
        note(doubt)
    listing = _labelled(listing, settings)
    ids = listing.class_names
    if ids is None:
        class_names, labels = classes_of(listing.labels, settings.case_sensitive, listing.labels_are_cells)
    else:
        position = {label: index for index, label in enumerate(ids)}
        class_names, labels = tuple(map(readable, ids.values())), np.array([position[each] for each in listing.labels])
    sites = listing.clients or (listing.phases and ["0"] * len(labels))
    sites_of = _spelled_alike(sites) if sites else None
    catalogue = Catalogue(
        class_names,
        labels,
        _splits(listing, sites_of, is_one_site),
        class_keys=None if ids is None or all(map(str.isdecimal, ids)) else tuple(ids),
        groups=_groups(listing.groups, settings) if listing.groups else None,
        sites=sites_of,
        phases=np.array(listing.phases) if listing.phases else None,
        domains=_spelled_alike(listing.domains) if listing.domains else None,
    )
    return Dataset(catalogue, listing.stored_images, own=True, layout=listing.layout)


def _labelled(listing: Listing, settings: DataSettings) -> Listing:
    """Leaves out images without a label, except the training images of a client or domain that has none."""
    marks = {""} | (missing(listing.labels, settings.missing) if listing.labels_are_cells else set())
    has_label = np.array([label not in marks for label in listing.labels], bool)
    if not has_label.any():
        raise C2PromptError(f"No image of {listing.layout} has a label.")
    trains = np.isin(listing.splits, (Split.TRAIN, Split.UNDECIDED))
    if (
        kept := trains & at_unlabelled_owner(has_label.tolist(), trains.tolist(), listing.clients or listing.domains)
    ).any():
        stand_in = listing.labels[has_label.argmax()]
        labels = [stand_in if is_kept else label for label, is_kept in zip(listing.labels, kept, strict=True)]
        splits = [Split.UNLABELLED if is_kept else split for split, is_kept in zip(listing.splits, kept, strict=True)]
        listing = replace(listing, labels=labels, splits=splits)
    if not (unlabelled := np.flatnonzero(~has_label & ~kept).tolist()):
        return listing
    names, written = (listing.names[row] for row in unlabelled), sorted(marks - {""})
    remedy = f" If {some(written)} is a class, list only the real marks in data.missing." if written else ""
    note(f"{len(unlabelled):,} images are unlabelled, so they are left out: {some(names, 3)}.{remedy}")
    return listing.only([row for row, label in enumerate(listing.labels) if label not in marks])


def _groups(groups: list[str], settings: DataSettings) -> np.ndarray:
    marks = missing(groups, settings.missing, none_is_a_name=False)
    keys = {group: "" if group in marks else same_value(group).casefold() for group in set(groups)}
    return np.array([keys[group] for group in groups])


def _spelled_alike(names: list[str]) -> np.ndarray:
    spellings = {name: readable(name) for name in set(names)}
    return np.asarray(np.take(*enumerate_names([spellings[name] for name in names])))


def _splits(listing: Listing, sites: np.ndarray | None, is_one_site: bool) -> np.ndarray:
    """Each image's split. A site with no training rows is held out, and the others are split without it."""
    splits = np.array(listing.splits)
    trains = np.isin(splits, (Split.TRAIN, Split.UNDECIDED))
    at_training_site = np.ones(len(splits), bool)
    if sites is not None and (trains.any() or is_one_site):
        at_training_site = np.isin(sites, sites[trains])
    labelled = splits != Split.UNLABELLED
    splits[labelled & at_training_site] = settle_splits(
        splits[labelled & at_training_site], f"The data in {listing.layout}"
    )
    splits[labelled & ~at_training_site] = Split.TEST
    return splits
