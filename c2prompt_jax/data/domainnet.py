"""DomainNet, split and labelled by its official lists. Sorting its folder names would give other labels."""

from pathlib import Path

import numpy as np

from c2prompt_jax.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset
from c2prompt_jax.data.download import Remote, fetch
from c2prompt_jax.data.files import Files, existing, find, open_files
from c2prompt_jax.data.folders import as_images
from c2prompt_jax.errors import C2PromptError, unknown
from c2prompt_jax.messages import note
from c2prompt_jax.settings import DataSettings, RuntimeSettings
from c2prompt_jax.storage import cache_folder

CLASS_COUNT = 345
DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
ARCHIVE_BYTES = 18.4e9 / len(DOMAINS)  # On average.
_HOME = "http://csr.bu.edu/ftp/visda/2019/multi-source"


def chosen_domains(settings: DataSettings) -> list[str]:
    wanted = sorted({domain.lower() for domain in settings.domains or DOMAINS})
    for domain in wanted:
        if domain not in DOMAINS:
            raise unknown("domain in data.domains", domain, DOMAINS)
    return wanted


def read(settings: DataSettings, runtime: RuntimeSettings) -> Dataset:
    domains = chosen_domains(settings)
    given = None if settings.path is None else existing(settings.path)
    if given is None:
        sources = dict(zip(domains, fetch([_archive(domain) for domain in domains], runtime), strict=True))
    else:
        sources = _locate(given, domains, all_needed=bool(settings.domains))

    files: Files = {}
    rows: list[tuple[str, int, Split, str]] = []
    for domain, source in sources.items():
        in_source = open_files(source, cache_folder(runtime))
        found = {"/".join([domain, *name.lower().split("/")[-2:]]): read for name, read in in_source.items()}
        listed = [
            (name, label, split, domain)
            for split in (Split.TRAIN, Split.TEST)
            for name, label in _read_list(_locate_list(f"{domain}_{split.name.lower()}.txt", given, runtime))
        ]
        present = {name: found[name.lower()] for name, *_ in listed if name.lower() in found}
        if not present:
            raise C2PromptError(
                f"{source} has none of the listed files, such as {listed[0][0]}. "
                "The clipart and painting archives with hashed names are another edition: "
                f"the lists go with {_archive(domain).url}."
            )
        files |= present
        rows += listed

    names, labels, splits, row_domains = zip(*rows, strict=True)
    words = {label: name.split("/")[-2] for name, label in zip(names, labels, strict=True)}
    class_names = tuple(words.get(label, f"class {label}") for label in range(max(words) + 1))
    catalogue = Catalogue(class_names, np.array(labels), np.array(splits), domains=np.array(row_domains))
    return Dataset(catalogue, as_images(files, names))


def _archive(domain: str) -> Remote:
    folder = "groundtruth/" if domain in ("clipart", "painting") else ""
    return Remote(f"{_HOME}/{folder}{domain}.zip", ARCHIVE_BYTES)


def _locate(given: Path, domains: list[str], all_needed: bool) -> dict[str, Path]:
    found = {
        domain: given if given.stem.lower() == domain else find(given, domain, f"{domain}.zip") for domain in domains
    }
    sources = {domain: path for domain, path in found.items() if path}
    if absent := ", ".join(domain for domain in domains if domain not in sources):
        if all_needed or not sources:
            raise C2PromptError(f"{given} has no folder or zip archive for {absent}. Check data.path and data.domains.")
        note(f"{given} lacks {absent}, so this run uses only {', '.join(sources)}.")
    return sources


def _locate_list(name: str, near: Path | None, runtime: RuntimeSettings) -> Path:
    found = near and (find(near, name, depth=1) or find(near.parent, name, depth=1) or find(near, name))
    return found or fetch([Remote(f"{_HOME}/domainnet/txt/{name}", 2e6)], runtime)[0]


def _read_list(path: Path) -> list[tuple[str, int]]:
    rows = []
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if not line.strip():
            continue
        *name, label = line.strip().replace("\\", "/").rsplit(maxsplit=1)
        if not (name and name[0].count("/") >= 2 and label.isdecimal() and int(label) < CLASS_COUNT):
            raise C2PromptError(f"Line {number} of {path} is not `domain/class/file.jpg label`. Get the list again.")
        rows.append(("/".join(name[0].split("/")[-3:]), int(label)))
    if not rows:
        raise C2PromptError(f"{path} is empty. Get the list again.")
    return rows
