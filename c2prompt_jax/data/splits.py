"""Recognises a dataset's splits, and draws missing ones. A drawn split never separates a group or equal images."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note, some
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.base.text import canonical
from c2prompt_jax.data.catalogue import Catalogue, Split

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("test", "testing"), Split.TEST),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Split.VALIDATION),
}
_WORD = re.compile(r"[^\W\d_]+")


def split_named(name: str) -> Split | None:
    """The split that a folder or file is named after, as in `train`, `seg_train`, `Test Set` or `val.txt`."""
    return next((SPLIT_NAMES[word] for word in _WORD.findall(canonical(name)) if word in SPLIT_NAMES), None)


def without_split(name: str) -> str:
    """A name without its word for a split, so that `seg_train` and `seg_test` become equal."""
    return _WORD.sub(lambda word: "" if word[0] in SPLIT_NAMES else word[0], canonical(name))


def settle_splits(splits: Sequence[Split] | np.ndarray, source: object) -> np.ndarray:
    """Completes the splits that the data came with.

    Without test images, the validation images serve for testing. With neither, all images become `UNDECIDED`.
    """
    stated = np.array(splits)
    given = set(stated.tolist())
    if given <= {Split.TRAIN, Split.UNDECIDED}:
        return np.full(len(stated), Split.UNDECIDED)
    if Split.TRAIN not in given:
        raise C2PromptError(f"{source} has test or validation images, but none for training.")
    return stated if Split.TEST in given else np.where(stated == Split.VALIDATION, Split.TEST, stated)


def set_aside(
    catalogue: Catalogue, digests: np.ndarray, source: Split, target: Split, share: float, seed: int
) -> Catalogue:
    """Moves about `share` of each class, at each site, from `source` to `target`. The rest are training images.

    `digests` identifies the content of each of `catalogue.rows(source)`.
    """
    rows = catalogue.rows(source)
    columns = [catalogue.labels, catalogue.sites, catalogue.phases, catalogue.domains]
    strata = list(zip(*(column[rows].tolist() for column in columns if column is not None), strict=True))
    units = _inseparable(digests, None if catalogue.groups is None else catalogue.groups[rows])
    units = [units[index] for index in random_for(seed, f"{target.name} split").permutation(len(units))]
    chosen = _choose([Counter(strata[position] for position in unit) for unit in units], share)
    if not chosen:
        raise C2PromptError(
            f"No image can be set aside as {target.name.lower()} data: no class has two different images in different "
            "groups. Add images, or give a split of your own."
        )
    splits = catalogue.splits.copy()
    splits[rows] = Split.TRAIN
    splits[rows[np.concatenate([units[index] for index in chosen])]] = target
    return replace(catalogue, splits=splits)


def report_leaks(catalogue: Catalogue, digests: np.ndarray, names: Sequence[str]) -> None:
    """Says which images and groups lie on both sides of a split that the user made."""
    if leaked := _straddling(digests, catalogue.splits):
        pairs = (f"{names[first]} = {names[second]}" for first, second in leaked)
        note(f"{len(leaked)} identical images are in more than one split, which flatters the results: {some(pairs)}.")
    if catalogue.groups is not None and (leaked := _straddling(catalogue.groups, catalogue.splits)):
        groups = (catalogue.groups[first] for first, _ in leaked)
        note(f"{len(leaked)} groups are in more than one split, which flatters the results: {some(groups)}.")


def _straddling(keys: np.ndarray, splits: np.ndarray) -> list[tuple[int, int]]:
    first_row: dict[str, int] = {}
    pairs: dict[str, tuple[int, int]] = {}
    for row, key in enumerate(keys.tolist()):
        if key and splits[first_row.setdefault(key, row)] != splits[row]:
            pairs.setdefault(key, (first_row[key], row))
    return list(pairs.values())


def _inseparable(digests: np.ndarray, groups: np.ndarray | None) -> list[list[int]]:
    """Sets of positions that must stay in one split, since equal images or shared groups connect them."""
    positions = np.arange(len(digests))
    links = []
    for keys in [digests] if groups is None else [digests, groups]:
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        links.append(np.where(keys == "", positions, first[inverse]))
    edges = np.tile(positions, len(links)), np.concatenate(links)
    graph = coo_array((np.ones(len(edges[0])), edges), shape=(len(positions),) * 2)
    units = defaultdict(list)
    for position, unit in enumerate(connected_components(graph, directed=False)[1].tolist()):
        units[unit].append(position)
    return list(units.values())


def _choose(units: list[Counter], share: float) -> set[int]:
    """The units to set aside, so that each stratum gives about `share` of its images.

    A unit counts inseparable images by stratum. Units are taken in turn if they bring the strata nearer their shares. A
    stratum that still has nothing then gets its smallest unit. No stratum is emptied.
    """
    sizes: Counter = Counter()
    for unit in units:
        sizes.update(unit)
    wanted = {stratum: max(1, round(share * size)) for stratum, size in sizes.items()}
    taken: Counter = Counter()
    chosen = set()

    def take_if(index: int, helps: bool) -> None:
        if (
            helps
            and index not in chosen
            and all(taken[key] + count < sizes[key] for key, count in units[index].items())
        ):
            chosen.add(index)
            taken.update(units[index])

    for index, unit in enumerate(units):
        gain = sum(abs(wanted[key] - taken[key]) - abs(wanted[key] - taken[key] - count) for key, count in unit.items())
        take_if(index, gain > 0)
    for index in sorted(range(len(units)), key=lambda index: units[index].total()):
        take_if(index, any(not taken[key] for key in units[index]))
    return chosen
