"""Detects the layout of `data.path`, and calls the reader for that layout."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import DataSettings
from c2prompt_jax.base.text import enumerate_names, find_name
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.decoding import HEIC_REMEDY, is_heic, is_image
from c2prompt_jax.data.files import Files, is_archive, open_files
from c2prompt_jax.data.own import domain_folders, folders, label_files, npz, parquet, side_files
from c2prompt_jax.data.own.listing import Listing
from c2prompt_jax.data.splits import settle_splits


def read(path: Path, settings: DataSettings, by_domain: bool, cache: Path) -> Listing:
    suffix = path.suffix.lower()
    if path.is_dir() or is_archive(path):
        files = open_files(path, cache)
        listing = _noting_skipped_files(_read_folder(files, path, settings, by_domain, cache), files)
    elif suffix in label_files.EXTENSIONS:
        listing = label_files.read_file(path, settings, by_domain, cache)
    elif suffix == ".npz":
        listing = npz.read(path.read_bytes, path.name, settings)
    elif suffix == ".parquet":
        listing = parquet.read(path.parent, [path.name], settings, by_domain)
    else:
        kinds = ", ".join([*label_files.EXTENSIONS, ".npz", ".parquet"])
        raise C2PromptError(f"{path} is neither a folder, nor a zip or tar archive, nor a file of labels ({kinds}).")
    return _of_chosen_domains(listing, settings) if listing.domains else listing


def _read_folder(files: Files, path: Path, settings: DataSettings, by_domain: bool, cache: Path) -> Listing:
    def read_labels(chosen: label_files.Splits) -> Listing:
        return label_files.read_among(files, chosen, path, settings, by_domain, cache)

    def read_without_class_folders(problem: C2PromptError) -> Listing:
        if found := [name for name in files if name.lower().endswith(".parquet")]:
            if not path.is_dir():
                raise C2PromptError(f"{path} holds Parquet files. Unpack it, and give the folder as data.path.")
            return parquet.read(path, found, settings, by_domain)
        arrays = [name for name in files if name.lower().endswith(".npz")]
        options = sets or [{name: Split.UNDECIDED} for name in (arrays or _tables(files))]
        if len(options) > 1:
            listed = some(name for option in options for name in option)
            raise C2PromptError(f"{path} has several files that may hold labels ({listed}). Give one as data.path.")
        if options:
            return npz.read(files[arrays[0]], arrays[0], settings) if arrays and not sets else read_labels(options[0])
        raise C2PromptError(f"{problem} {HEIC_REMEDY}") if any(map(is_heic, files)) else problem

    if settings.layout != "auto":
        return (
            domain_folders.read(files, path, settings.layout)
            if by_domain
            else folders.read(files, path, settings.layout)
        )
    if not by_domain and (listing := side_files.read_cub(files) or side_files.read_tiny_imagenet(files)):
        return listing
    sets = label_files.sets_of(files)
    try:
        if settings.columns:
            raise folders.NoClassFoldersError(f"data.columns is set, but {path} has no table.")
        listing = domain_folders.read(files, path, "auto") if by_domain else folders.read(files, path)
    except folders.NoClassFoldersError as problem:
        return read_without_class_folders(problem)

    given = {split for split, label in zip(listing.splits, listing.labels, strict=True) if label}
    if given <= {Split.TRAIN, Split.UNDECIDED} and sets and len(sets[0]) > 1:
        try:
            if len(sets) > 1 or by_domain:
                raise C2PromptError("Give one of them as data.path.")
            return _with_folder_labels(read_labels(sets[0]), listing)
        except C2PromptError as error:
            listed = some(name for splits in sets for name in splits)
            listing.doubts.append(f"A split is drawn, although {listed} may give one. {error}")
    elif tables := [name for name in _tables(files) if name.lower().endswith(label_files.TABLES)]:
        listing.doubts.append(
            f"The labels are the folders' names. If {some(tables)} has other labels or a split, give it as data.path."
        )
    return listing


def _with_folder_labels(listed: Listing, in_folders: Listing) -> Listing:
    """Takes the labels from the class folders if the lists have only paths, so that the lists give just the split."""
    label_of = dict(zip(in_folders.names, in_folders.labels, strict=True))
    if listed.labels_are_cells or not all(name in label_of for name in listed.names):
        return listed
    return replace(listed, labels=[label_of[name] for name in listed.names], class_names=None, doubts=in_folders.doubts)


def _tables(files: Files) -> list[str]:
    """The shallowest tables or, if there are none, the shallowest text files that are not notes."""
    notes = ("readme", "licen", "classes", "requirements")
    for extensions in (label_files.TABLES, (".txt",)):
        found = [name for name in files if name.lower().endswith(extensions)]
        if found := [name for name in found if not name.rpartition("/")[2].lower().startswith(notes)]:
            top = min(name.count("/") for name in found)
            return [name for name in found if name.count("/") == top]
    return []


def _noting_skipped_files(listing: Listing, files: Files) -> Listing:
    used = {*listing.names, *listing.side_files}
    if skipped := [name for name in files if name not in used]:
        remedy = f" {HEIC_REMEDY}" if any(is_heic(name) and not is_image(name) for name in skipped) else ""
        listing.doubts.append(f"Skipped {len(skipped):,} files that are not labelled images: {some(skipped)}.{remedy}")
    return listing


def _of_chosen_domains(listing: Listing, settings: DataSettings) -> Listing:
    """Keeps the domains in `data.domains`, and settles splits for each domain, since only some may come split."""
    assert listing.domains is not None
    splits = np.array(listing.splits)
    kept = (np.array(listing.labels) == "") & np.isin(splits, (Split.TEST, Split.VALIDATION))  # To be reported later.
    usable = np.flatnonzero(~kept)
    names, domain_of = enumerate_names([listing.domains[row] for row in usable])
    for index in {find_name(name, names, "domain in data.domains") for name in settings.domains or names}:
        rows = usable[domain_of == index]
        splits[rows], kept[rows] = settle_splits(splits[rows], f"The domain {names[index]}"), True
    return replace(listing, splits=list(map(Split, splits))).only(np.flatnonzero(kept).tolist())
