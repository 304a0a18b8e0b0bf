"""A user's images as `<domain>/<class>/…`, perhaps with splits above or below the domains."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from c2prompt_jax.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset
from c2prompt_jax.data.files import open_files
from c2prompt_jax.data.folders import (
    Folders,
    as_images,
    by_split,
    classes_of,
    folders_of,
    report_skipped,
    settle_splits,
)
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.text import enumerate_names, find_name


def read(path: Path, wanted: tuple[str, ...] | None, cache: Path) -> Dataset:
    files = open_files(path, cache)
    folders = folders_of(files)
    placed = {
        name: (split, *parts[:2])
        for name, (split, parts) in (by_split(folders) or _split_within_domains(folders)).items()
        if len(parts) >= 2
    }
    if len(placed) <= len(folders) / 2:
        raise C2PromptError(
            f"{path} needs its images as <domain>/<class>/<image>, in at least two domains, with any train/ and "
            "test/ folders above or below the domains. For <class>/<image>, set data.name=folder."
        )
    report_skipped(files, placed)
    names = list(placed)
    stated, domains, labels = (np.array(column) for column in zip(*placed.values(), strict=True))
    domain_names, domain_of = enumerate_names(domains.tolist())
    chosen = [find_name(name, domain_names, "domain in data.domains") for name in wanted or domain_names]
    for index in chosen:
        within = domain_of == index
        stated[within] = settle_splits(list(map(Split, stated[within])), f"The domain {domain_names[index]}")
    rows = np.flatnonzero(np.isin(domain_of, chosen))
    catalogue = Catalogue(
        *classes_of(labels[rows].tolist(), path), stated[rows], domains=np.take(domain_names, domain_of[rows])
    )
    return Dataset(catalogue, as_images(files, [names[row] for row in rows]), own=True)


def _split_within_domains(folders: Folders) -> dict[str, tuple[Split, tuple[str, ...]]]:
    by_domain: defaultdict[str, Folders] = defaultdict(dict)
    for name, parts in folders.items():
        if parts[1:]:
            by_domain[parts[0]][name] = parts[1:]
    return {
        name: (split, (domain, *parts))
        for domain, inner in by_domain.items()
        for name, (split, parts) in (by_split(inner) or {n: (Split.UNDECIDED, p) for n, p in inner.items()}).items()
    }
