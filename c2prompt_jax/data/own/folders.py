"""Images sorted into folders by class, and perhaps by split above that."""

from collections import defaultdict
from functools import lru_cache
from pathlib import Path, PurePosixPath

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.text import canonical
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.decoding import is_image
from c2prompt_jax.data.files import Files
from c2prompt_jax.data.own.listing import Listing
from c2prompt_jax.data.splits import split_named

Folders = dict[str, tuple[str, ...]]  # The folders above each image.

IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_ANNOTATION_FOLDERS = {"annotations", "annotation", "masks", "mask", "labels", "segmentations", "trimaps"}


class NoClassFoldersError(C2PromptError):
    """The folders do not name classes, so the caller should look for a file of labels."""


def read(files: Files, path: Path, layout: str = "auto") -> Listing:
    folders = folders_of(files)
    splits, folders = by_split(folders, layout, path) or ({}, folders)
    folders, doubts = {name: parts for name, parts in unwrapped(folders).items() if parts}, []
    classes: defaultdict[Split, set[str]] = defaultdict(set)
    for name, parts in folders.items():
        classes[splits.get(name, Split.TRAIN)].add(parts[0])
    if not classes[Split.TRAIN] or len(set().union(*classes.values())) < 2:
        found = f"images of only one class ({some(classes[Split.TRAIN])})" if classes[Split.TRAIN] else None
        raise NoClassFoldersError(
            f"{path} has {found or 'no images in folders named by class'}. data.path needs <class>/<image>, or "
            "train/<class>/<image> with test/ or val/, or else a table of labels, such as a CSV of path and label."
        )
    tops = {canonical(name) for names in classes.values() for name in names}
    if layout == "auto" and tops & IMAGE_FOLDERS and tops <= IMAGE_FOLDERS | _ANNOTATION_FOLDERS:
        raise NoClassFoldersError(
            f"The folders {some(sorted(tops))} of {path} look like kinds of files, not classes. Give the folder of the "
            "class folders, or a table of labels, as data.path. If they are classes, set data.layout=classes."
        )
    # A lone folder such as test/images or test/unknown is there for loaders that insist on one.
    trained = set(map(canonical, classes[Split.TRAIN]))
    unlabelled = [split for split, names in classes.items() if len(names) == 1 and canonical(min(names)) not in trained]
    if inner := _classes_inside(set(folders.values())):
        doubts.append(
            f"The classes are the top folders of {path}: {some(sorted(classes[Split.TRAIN]))}. If you meant the "
            f"folders inside them ({some(inner)}), give one top folder as data.path, or set data.name=domain_folders."
        )
    names = list(folders)
    stated = [splits.get(name, Split.UNDECIDED) for name in names]
    labels = ["" if split in unlabelled else folders[name][0] for name, split in zip(names, stated, strict=True)]
    layout = "split and class folders" if splits else "class folders"
    return Listing(
        layout, names, [files[name] for name in names], labels, stated, labels_are_cells=False, doubts=doubts
    )


def folders_of(files: Files) -> Folders:
    return unwrapped({name: _parts(name.rpartition("/")[0]) for name in files if "/" in name and is_image(name)})


def unwrapped(folders: Folders) -> Folders:
    """Each image's folders, without the top levels that all images share, such as `images/`."""
    while len({parts[0] for parts in folders.values() if parts}) == 1 and any(parts[1:] for parts in folders.values()):
        folders = {name: parts[1:] for name, parts in folders.items() if parts[1:]}
    return folders


def by_split(folders: Folders, layout: str, source: object) -> tuple[dict[str, Split], Folders] | None:
    """Each image's split, and its folders below the split's folder.

    Returns None if the top folders are classes, one of which may be named "train".
    """
    inside: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
    for parts in set(folders.values()):
        inside[parts[0]].add(parts[1:])
    split_of = {top: split for top in inside if (split := split_named(top)) is not None}
    if layout == "splits" and Split.TRAIN not in split_of.values():
        raise C2PromptError(f"data.layout is splits, but {source} has no train/ folder.")
    if layout == "classes" or (layout == "auto" and not _are_splits(inside, split_of, source)):
        return None

    def below(parts: tuple[str, ...]) -> tuple[str, ...]:
        """The folders below the split's. The second `train` of train/train/ is dropped if it has no siblings."""
        is_repeated = parts[1:] and canonical(parts[1]) == canonical(parts[0])
        return parts[2:] if is_repeated and only_child[parts[0]] else parts[1:]

    only_child = {top: len({parts[:1] for parts in inner if parts}) == 1 for top, inner in inside.items()}
    placed = {name: parts for name, parts in folders.items() if parts[0] in split_of}
    return {name: split_of[parts[0]] for name, parts in placed.items()}, {n: below(p) for n, p in placed.items()}


def _are_splits(inside: dict[str, set[tuple[str, ...]]], split_of: dict[str, Split], source: object) -> bool:
    trained = {parts for top, split in split_of.items() if split == Split.TRAIN for parts in inside[top]}
    tested = {parts for top, split in split_of.items() if split != Split.TRAIN for parts in inside[top]}
    others = sorted(inside.keys() - split_of.keys())
    if not trained or not others:
        return bool(trained)
    if len(trained - {()}) < 2:
        return False
    if len(others) > 1 and not tested:
        raise C2PromptError(
            f"In {source}, {some(split_of)} may be a split that holds the classes, or a class beside {some(others)}. "
            "Say which: data.layout=splits or data.layout=classes."
        )
    return True


def _classes_inside(distinct: set[tuple[str, ...]]) -> list[str]:
    """Subfolder names that several top folders share, a sign that the top folders are domains and not classes."""
    below = unwrapped({"/".join(parts): parts[1:] for parts in distinct})
    inner, pairs = (
        {parts[:1] for parts in below.values()},
        {(name.split("/")[0], parts[:1]) for name, parts in below.items()},
    )
    return sorted(name for (name,) in inner) if () not in inner and 1 < len(inner) < len(pairs) else []


@lru_cache(maxsize=1)  # Names come sorted, so the images of a folder share one tuple.
def _parts(folder: str) -> tuple[str, ...]:
    return PurePosixPath(folder).parts
