"""ImageNet-R, split and labelled by CODA-Prompt's lists."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import yaml

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.settings import DataSettings, RuntimeSettings
from c2prompt_jax.base.storage import cache_folder
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset
from c2prompt_jax.data.decoding import is_image
from c2prompt_jax.data.download import Remote, fetch
from c2prompt_jax.data.files import Files, as_images, existing, find, open_files
from c2prompt_jax.data.splits import SPLIT_NAMES

CLASS_COUNT = 200
ARCHIVE = Remote(
    "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
    2_191_079_936,
    "18c6bf493b39a0d975d48e587437f562caab9c52ae6327dcfa9dd8eb54aa1b52",
)
_SPLITS = (
    "https://raw.githubusercontent.com/GT-RIPL/CODA-Prompt/6417d4f68754be68b697c7ca2323ee61e791e1a3/dataloaders/splits"
)
LISTS = (
    Remote(
        f"{_SPLITS}/imagenet-r_train.yaml",
        1_137_662,
        "6bcaa14ca9359915ac3a44c48ae71388146385686eb15da79a37844421a0b845",
    ),
    Remote(
        f"{_SPLITS}/imagenet-r_test.yaml", 284_216, "57275ac242d68983a4f39ccb81ec34f48b1bd920b9cd79e6e8040d7c042db02a"
    ),
)


def read(settings: DataSettings, runtime: RuntimeSettings) -> Dataset:
    if settings.path is None:
        *lists, path = fetch([*LISTS, ARCHIVE], runtime)
    else:
        given = existing(settings.path)
        is_dataset = given.is_file() or any(re.fullmatch(r"n\d{8}", entry.name) for entry in given.iterdir())
        path = given if is_dataset else find(given, "imagenet-r", "imagenet_r", "imagenet-r.tar") or given
        lists = locate_lists(given, runtime)
    return assemble(open_files(path, cache_folder(runtime)), lists, path)


def locate_lists(near: Path, runtime: RuntimeSettings) -> list[Path]:
    """The train and test lists: copies in or beside `near` if there are any, and otherwise downloads."""
    found = [find(near, remote.name) or find(near.parent, remote.name, depth=1) for remote in LISTS]
    return [path or fetch([remote], runtime)[0] for path, remote in zip(found, LISTS, strict=True)]


def assemble(files: Files, lists: list[Path], path: Path) -> Dataset:
    train, test = (_read_list(file) for file in lists)
    label_of = {name.partition("/")[0]: label for name, label in (train | test).items()}
    if sorted(label_of.values()) != list(range(len(label_of))):
        raise C2PromptError(f"{lists[0]} and {lists[1]} do not give each class one label. Get them again.")
    found = {name: name.lower().split("/") for name in files if is_image(name)}
    found = {name: parts for name, parts in found.items() if len(parts) > 1 and parts[-2] in label_of}
    if not found:
        raise C2PromptError(f"{path} holds no ImageNet-R image, such as n01443537/art_0.jpg. Check data.path.")

    own_splits = {
        name: SPLIT_NAMES[parts[-3]] for name, parts in found.items() if parts[-3:-2] and parts[-3] in SPLIT_NAMES
    }
    listed = len(set(own_splits.values())) < 2
    if listed:
        located = {"/".join(parts[-2:]): name for name, parts in found.items()}
        names = [located.get(name, name) for name in (*train, *test)]
        splits = np.repeat([Split.TRAIN, Split.TEST], [len(train), len(test)])
    else:
        note(
            f"{path} has a train and test split of its own. It is not the listed split, so figures are not comparable."
        )
        names, splits = list(own_splits), np.minimum(list(own_splits.values()), Split.TEST)

    keys = tuple(sorted(label_of, key=label_of.__getitem__))
    labels = np.array([label_of[name.lower().split("/")[-2]] for name in names])
    words = _words(files)
    catalogue = Catalogue(tuple(words.get(key, key) for key in keys), labels, splits, listed=listed, class_keys=keys)
    return Dataset(catalogue, as_images(files, names))


def _read_list(path: Path) -> dict[str, int]:
    try:
        content = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        rows = zip(content["data"], content["targets"], strict=True)
        return {"/".join(name.lower().split("/")[-2:]): int(label) for name, label in rows}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise C2PromptError(f"{path} is not a whole list of `data` and `targets` ({error}). Get it again.") from error


def _words(files: Files) -> Mapping[str, str]:
    """The name of each WordNet id, from the archive's README if it is there."""
    text = b"".join(read() for name, read in files.items() if Path(name).name.lower() == "readme.txt")
    return dict(re.findall(r"^(n\d{8}) +(\S+)", text.decode("latin-1"), re.MULTILINE))
