"""Images as `<domain>/<class>/…`, perhaps with splits above or below the domains."""

from collections import defaultdict
from pathlib import Path

from c2prompt_jax.base.text import canonical
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.files import Files
from c2prompt_jax.data.own.folders import IMAGE_FOLDERS, Folders, NoClassFoldersError, by_split, folders_of, unwrapped
from c2prompt_jax.data.own.listing import Listing


def read(files: Files, path: Path, layout: str) -> Listing:
    everything = folders_of(files)
    splits, folders = by_split(everything, "classes" if layout == "classes" else "auto", path) or ({}, everything)
    folders = {name: parts for name, parts in unwrapped(folders).items() if parts[1:]}
    domain_of = {name: parts[0] for name, parts in folders.items()}
    below = unwrapped({name: parts[1:] for name, parts in folders.items()})
    by_domain: defaultdict[str, Folders] = defaultdict(dict)
    for name, parts in below.items():
        by_domain[domain_of[name]][name] = parts

    labels: dict[str, str] = {}
    for domain, inner in by_domain.items():
        if all(canonical(parts[0]) in {canonical(domain), *IMAGE_FOLDERS} for parts in inner.values()):
            inner = unwrapped(inner)
        if not splits.keys() & inner.keys() and (found := by_split(inner, layout, f"the domain {domain}")):
            splits |= found[0]
            inner = unwrapped(found[1])
        labels |= {name: parts[0] for name, parts in inner.items() if parts}
    if len(labels) <= len(everything) / 2:
        raise NoClassFoldersError(
            f"{path} needs its images as <domain>/<class>/<image>, in at least two domains, with any train/ and test/ "
            "folders above or below the domains. For <class>/<image>, set data.name=folder, in another scenario."
        )
    names = sorted(labels)
    return Listing(
        "domain and class folders",
        names,
        [files[name] for name in names],
        [labels[name] for name in names],
        [splits.get(name, Split.UNDECIDED) for name in names],
        domains=[domain_of[name] for name in names],
        labels_are_cells=False,
    )
