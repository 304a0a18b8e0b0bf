"""Tables and lists of labels: one file, or one for each split."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import DataSettings
from c2prompt_jax.base.storage import local_path
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.files import Files, open_files
from c2prompt_jax.data.own import lists, table
from c2prompt_jax.data.own.columns import listing_of, stated_columns
from c2prompt_jax.data.own.listing import Listing, joined
from c2prompt_jax.data.own.locating import Surroundings, with_images
from c2prompt_jax.data.splits import split_named, without_split

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
EXTENSIONS = (*TABLES, ".txt")

Splits = dict[str, Split]  # The split of each label file.


def sets_of(names: Iterable[str]) -> list[Splits]:
    """Groups label files whose paths differ only in a split's name, such as train.txt and test.txt.

    Only the groups that have a training file are returned.
    """
    sets: defaultdict[str, Splits] = defaultdict(dict)
    for name in names:
        if name.lower().endswith(EXTENSIONS):
            *above, parent, file = f"/{name}".lower().replace("trainval", "train").split("/")
            split = split_named(file)
            if split is None and file.endswith(TABLES):
                split = split_named(parent)
            if split is not None:
                sets["/".join([*above, without_split(parent), without_split(file)])][name] = split
    for splits in sets.values():
        if list(splits.values()).count(Split.TRAIN) > 1:  # trainval.txt then repeats train.txt and val.txt.
            for name in [name for name in splits if "trainval" in name.lower()]:
                del splits[name]
    found = [splits for splits in sets.values() if Split.TRAIN in splits.values()]
    return [splits for splits in found if len(splits) > 1] or found


def read_file(path: Path, settings: DataSettings, by_domain: bool, cache_folder: Path) -> Listing:
    """Reads the label file that `data.path` names.

    A list without a header is read together with the other splits' lists beside it. A table is read alone, since it can
    have a split column.
    """
    folder = path.parent
    beside = next((each for each in sets_of(file.name for file in folder.iterdir()) if path.name in each), {})
    files = {name: (folder / name).read_bytes for name in (path.name, *beside)}
    is_list = _parse(files[path.name], path.name, settings, Split.TEST, by_domain)[1] if len(beside) > 1 else False
    chosen = beside if is_list else {path.name: Split.UNDECIDED}
    listing = _read(
        files, cache(lambda: open_files(folder, cache_folder)), chosen, folder, settings, by_domain, cache_folder
    )
    if len(beside) > 1 and not is_list and Split.UNDECIDED in listing.splits:
        others = some(beside.keys() - {path.name})
        listing.doubts.append(f"{others} lies beside {path.name} and is not used. For that split, give their folder.")
    return listing


def read_among(
    files: Files, chosen: Splits, path: Path, settings: DataSettings, by_domain: bool, cache_folder: Path
) -> Listing:
    """Reads the `chosen` label files of a folder or an archive."""
    return _read(files, lambda: files, chosen, path, settings, by_domain, cache_folder)


def _read(
    label_files: Files,
    all_files: Callable[[], Files],
    chosen: Splits,
    root: Path,
    settings: DataSettings,
    by_domain: bool,
    cache_folder: Path,
) -> Listing:
    listings, are_lists = [], True
    for name, split in sorted(chosen.items(), key=lambda item: item[1]):
        listing, is_list = _parse(label_files[name], name, settings, split, by_domain)
        start = posixpath.dirname(name)
        around = Surroundings(all_files, start, root / start if root.is_dir() else None)
        if settings.image_folder:
            around = _in_image_folder(settings.image_folder, around, root, cache_folder)
        listings.append(replace(with_images(listing, around), side_files=(name,)))
        are_lists &= is_list
    whole = joined(listings, " and ".join(each.layout for each in listings))
    _refuse_shared_files(whole)
    return lists.with_folder_names(whole) if are_lists else whole


def _refuse_shared_files(listing: Listing) -> None:
    """Refuses an image with different labels in two splits, as when each split numbers its files from 0."""
    first: dict[str, tuple[str, Split]] = {}
    for name, label, split in zip(listing.names, listing.labels, listing.splits, strict=True):
        if label and (other := first.setdefault(name, (label, split)))[0] != label and other[1] != split:
            raise C2PromptError(
                f"In {listing.layout}, {name} is {other[0]} in one split and {label} in another. "
                "Check that each split's images are there, or write whole paths."
            )


def _parse(
    read: Callable[[], bytes], name: str, settings: DataSettings, split: Split, by_domain: bool
) -> tuple[Listing, bool]:
    """One label file's listing, and whether the file is a list without a header."""
    try:
        text = read().decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise C2PromptError(f"{name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    if not text.strip():
        raise C2PromptError(f"{name} is empty.")
    if name.lower().endswith((".jsonl", ".ndjson")):
        return listing_of(table.read_json_lines(text, name), settings, split, by_domain), False
    if cells := table.read_delimited(text, name, stated_columns(settings)):
        return listing_of(cells, settings, split, by_domain), False
    if listing := lists.read(text, name, split):
        return listing, True
    raise table.no_header(text, name)


def _in_image_folder(given: str, around: Surroundings, root: Path, cache_folder: Path) -> Surroundings:
    """Finds `data.image_folder`. A relative path starts from the table's folder, data.path or the current folder."""
    absolute = local_path(given, "data.image_folder")
    if around.on_disk is None:
        wanted = f"/{given.strip('/')}/"
        if inside := {name: read for name, read in around.files().items() if wanted in f"/{name}"}:
            return Surroundings(lambda: inside, given.strip("/"), None)
    for folder in (around.on_disk and around.on_disk / given, root / given, absolute):
        if folder and folder.exists():
            return Surroundings(lambda: open_files(folder, cache_folder), "", folder if folder.is_dir() else None)  # noqa: B023
    raise C2PromptError(f"data.image_folder is {given}, which does not exist in {around.on_disk or root} or here.")
