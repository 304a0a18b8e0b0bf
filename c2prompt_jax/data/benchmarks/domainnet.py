"""DomainNet, split and labelled by its official lists. Sorting its folder names would give other labels."""

from pathlib import Path

import numpy as np

from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.settings import DataSettings, RuntimeSettings
from c2prompt_jax.base.storage import cache_folder
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset
from c2prompt_jax.data.download import Remote, fetch
from c2prompt_jax.data.files import Files, as_images, existing, find, open_files

CLASS_COUNT = 345
DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
_HOME = "http://csr.bu.edu/ftp/visda/2019/multi-source"
# Sizes and SHA-256 checksums, as TensorFlow Datasets publishes them.
_FILES = {
    "clipart_test.txt": (628_917, "62c8e36aaba1c41ad9e249099739707220a44c08f167b37ef420f34a31628a6b"),
    "clipart_train.txt": (1_443_819, "affdadf5f95a7583e6b98030a3d35007e2613ee4dd942393c5a705ec2b429312"),
    "infograph_test.txt": (728_028, "413cfa54ac92e7e6b242f4f09fbd9c8ace85c4deaf3cb6c81ff6b68264460136"),
    "infograph_train.txt": (1_683_098, "36b44cbd41a2915e0dc73b4f4be8862a6f3c220f93c8d63fb2439beeae3aefda"),
    "painting_test.txt": (971_888, "11472b13b5188e09f06918b12eebb660588c97a20e43e268d9b02e3e37eb8f97"),
    "painting_train.txt": (2_241_901, "f1da38d50a702fddf1329f85bc607d7a2abcae7e6aec75e1fd49cc1bd340d47b"),
    "quickdraw_test.txt": (2_213_400, "2a00a60650a453c65c356da748fec54084a197272137c440e7d52d08947357bf"),
    "quickdraw_train.txt": (5_164_600, "3a5edd3bc215772010eebc87f158707703dd7e48091d13b816af81326a9d1c0f"),
    "real_test.txt": (1_911_327, "2b3f75bcde309aeb5931292084b2162e936b5f189e3bb1ad716f0f74c460864c"),
    "real_train.txt": (4_440_944, "19d483256d24aef19e581b65eda8333fd918aef3eb733fe499ff384120e3a289"),
    "sketch_test.txt": (850_581, "3fb48fca18c507c4321f007c3f62b308ec232ff6928cbfe2af64e76ec366e840"),
    "sketch_train.txt": (1_960_222, "72f4bc6afa5702a1ccba800d0053c1427de87439dfaf246dbc9a2e71abfec54f"),
    "clipart.zip": (1_270_909_081, "f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d"),
    "painting.zip": (3_679_366_174, "fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015"),
    "infograph.zip": (4_338_659_804, "891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa"),
    "quickdraw.zip": (459_920_701, "9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84"),
    "real.zip": (6_062_039_589, "d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63"),
    "sketch.zip": (2_633_992_926, "23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc"),
}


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
        sources = dict(zip(domains, fetch([remote(f"{domain}.zip") for domain in domains], runtime), strict=True))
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
                f"the lists go with {remote(f'{domain}.zip').url}."
            )
        files |= present
        rows += listed

    names, labels, splits, row_domains = zip(*rows, strict=True)
    words = {label: name.split("/")[-2] for name, label in zip(names, labels, strict=True)}
    class_names = tuple(words.get(label, f"class {label}") for label in range(max(words) + 1))
    catalogue = Catalogue(class_names, np.array(labels), np.array(splits), domains=np.array(row_domains))
    return Dataset(catalogue, as_images(files, names))


def remote(name: str) -> Remote:
    is_cleaned = name in ("clipart.zip", "painting.zip")
    folder = "domainnet/txt/" if name.endswith(".txt") else "groundtruth/" if is_cleaned else ""
    return Remote(f"{_HOME}/{folder}{name}", *_FILES[name])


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
    return found or fetch([remote(name)], runtime)[0]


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
