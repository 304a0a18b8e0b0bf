"""How the first release read a user's data. It serves only stored runs whose data is read otherwise today.

Those runs must get the very images and labels that they started with, so nothing here is ever corrected.
"""

import csv
import io
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import DataSettings
from c2prompt_jax.base.text import canonical, enumerate_names, find_name
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset, Encoded, Images
from c2prompt_jax.data.files import is_clutter, open_files
from c2prompt_jax.data.own.listing import Listing
from c2prompt_jax.data.own.locating import as_written
from c2prompt_jax.data.splits import SPLIT_NAMES, settle_splits, split_named

_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")

Placed = dict[str, tuple[Split, tuple[str, ...]]]  # Each image's split, and the folders below that.


def read_path(path: Path, settings: DataSettings, cache: Path) -> Dataset:
    try:
        if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
            return _read_table(path)
        return _read_folders(path, settings, cache)
    except (LookupError, ValueError, csv.Error) as error:
        raise C2PromptError(f"The first release could not have read {path}.") from error


def read_arrays(listing: Listing) -> Dataset:
    names = listing.class_names
    classes = (
        (tuple(names.values()), np.array(listing.labels).astype(int)) if names else enumerate_names(listing.labels)
    )
    groups = np.array(listing.groups) if listing.groups else None
    splits = settle_splits(listing.splits, "The arrays")
    catalogue = Catalogue(*classes, splits, groups=groups, domains=_spelled_alike(listing.domains))
    return Dataset(catalogue, listing.images, own=True)


def _dataset(images: Images, labels: list[str], splits: Any, **columns: Any) -> Dataset:
    return Dataset(Catalogue(*enumerate_names(labels), splits, **columns), images, own=True)


def _spelled_alike(names: list[str] | None) -> np.ndarray | None:
    return np.take(*enumerate_names(names)) if names else None


def _read_table(path: Path) -> Dataset:
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(path.read_text("utf-8-sig")), delimiter=delimiter, skipinitialspace=True)
        records = [[cell.strip() for cell in record] for record in reader]
        plain = [[canonical(cell) for cell in record] for record in records]
        if starts := [index for index, cells in enumerate(plain) if {"path", "label"} <= set(cells)]:
            break
    header = plain[starts[0]]
    rows = [
        dict(zip(header, records[index], strict=False))
        for index in range(starts[0], len(records))
        if any(records[index]) and plain[index] != header
    ]
    names, labels, splits, groups, sites, phases = (
        cells if any(cells := [row.get(name, "") for row in rows]) else []
        for name in ("path", "label", "split", "group", "client", "phase")
    )
    return _dataset(
        Encoded(names, lambda row: as_written(names[row], path.parent).read_bytes()),
        labels,
        settle_splits([SPLIT_NAMES[canonical(cell)] for cell in splits] or [Split.UNDECIDED] * len(rows), path),
        groups=np.array([canonical(cell) for cell in groups]) if groups else None,
        sites=_spelled_alike(sites or ["0"] * len(phases)),
        phases=np.array([int(float(cell.replace(",", "."))) for cell in phases]) if phases else None,
    )


def _read_folders(path: Path, settings: DataSettings, cache: Path) -> Dataset:
    files = {name.replace("\\", "/"): read for name, read in open_files(path, cache).items()}
    images = [name for name in sorted(files) if name.lower().endswith(_EXTENSIONS) and not is_clutter(name)]
    folders = {name: PurePosixPath(name).parts[:-1] for name in images if "/" in name}
    while len({parts[0] for parts in folders.values()}) == 1 and any(parts[1:] for parts in folders.values()):
        folders = {name: parts[1:] for name, parts in folders.items() if parts[1:]}
    depth = 2 if settings.name == "domain_folders" else 1
    placed = _by_split(folders) or (_by_domain(folders) if depth == 2 else _undecided(folders))
    names = [name for name, (_, parts) in placed.items() if len(parts) >= depth]
    splits, domains = np.array([placed[name][0] for name in names]), None
    if depth == 1:
        splits = settle_splits(splits, path)
    else:
        known, domain_of = enumerate_names([placed[name][1][0] for name in names])
        chosen = [find_name(name, known, "domain") for name in settings.domains or known]
        for index in chosen:
            splits[domain_of == index] = settle_splits(splits[domain_of == index], path)
        kept = np.isin(domain_of, chosen)
        names, splits, domains = np.array(names)[kept].tolist(), splits[kept], np.take(known, domain_of[kept])
    labels = [placed[name][1][depth - 1] for name in names]
    return _dataset(Encoded(names, lambda row: files[names[row]]()), labels, splits, domains=domains)


def _undecided(folders: dict[str, tuple[str, ...]]) -> Placed:
    return {name: (Split.UNDECIDED, parts) for name, parts in folders.items()}


def _by_split(folders: dict[str, tuple[str, ...]]) -> Placed:
    tops = {parts[0] for parts in folders.values()}
    split_of = {top: split for top in tops if (split := split_named(top)) is not None}
    has_classes = any(split_of.get(parts[0]) == Split.TRAIN and parts[1:] for parts in folders.values())
    if Split.TRAIN not in split_of.values() or not (has_classes or len(split_of) == len(tops)):
        return {}
    return {
        name: (split_of[parts[0]], parts[2:] if parts[2:] and canonical(parts[1]) == canonical(parts[0]) else parts[1:])
        for name, parts in folders.items()
        if parts[0] in split_of
    }


def _by_domain(folders: dict[str, tuple[str, ...]]) -> Placed:
    inside: defaultdict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
    for name, parts in folders.items():
        if parts[1:]:
            inside[parts[0]][name] = parts[1:]
    return {
        name: (split, (domain, *parts))
        for domain, inner in inside.items()
        for name, (split, parts) in (_by_split(inner) or _undecided(inner)).items()
    }
