"""CIFAR-100, in its binary or its Python edition, or as image files in folders."""

import io
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import DataSettings, RuntimeSettings
from c2prompt_jax.base.storage import cache_folder
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset
from c2prompt_jax.data.download import Remote, fetch
from c2prompt_jax.data.files import Files, existing, find, open_files
from c2prompt_jax.data.own import folders
from c2prompt_jax.data.own.listing import to_dataset

CLASS_COUNT = 100
ARCHIVE = Remote(
    "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
    168_513_733,
    "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
)
_RECORD_BYTES = 3074
_NAMES = ("cifar-100-binary", "cifar-100-python", "cifar-100-binary.tar.gz", "cifar-100-python.tar.gz")


def read(settings: DataSettings, runtime: RuntimeSettings) -> Dataset:
    path = fetch([ARCHIVE], runtime)[0] if settings.path is None else existing(settings.path)
    if path.is_dir() and not find(path, "train.bin", "meta", depth=1):
        path = find(path, *_NAMES) or path
    found = open_files(path, cache_folder(runtime))
    files = {name.rpartition("/")[2].lower(): read for name, read in found.items()}
    if {"train.bin", "test.bin", "fine_label_names.txt"} <= files.keys():
        names = files["fine_label_names.txt"]().decode("utf-8-sig").split()
        parts = [_read_binary(files[name](), path / name) for name in ("train.bin", "test.bin")]
    elif {"train", "test", "meta"} <= files.keys():
        names = _unpickle(files["meta"](), path / "meta", "fine_label_names")[0]
        parts = [_unpickle(files[name](), path / name, "data", "fine_labels") for name in ("train", "test")]
    elif folders.folders_of(found):
        return _read_folders(found, path)
    else:
        raise C2PromptError(
            f"{path} holds neither train.bin, test.bin and fine_label_names.txt, nor train, test and meta, "
            "nor train/ and test/ with a folder for each class. "
            "Give CIFAR-100's archive or folder as data.path, or leave that unset to download it."
        )
    planes, labels = (np.concatenate(both) for both in zip(*parts, strict=True))
    if len(names) != CLASS_COUNT or planes.shape != (len(labels), _RECORD_BYTES - 2) or labels.max() >= CLASS_COUNT:
        raise C2PromptError(
            f"{path} does not hold CIFAR-100: it needs 100 class names and 32-pixel images with those labels."
        )
    splits = np.repeat([Split.TRAIN, Split.TEST], [len(part[1]) for part in parts])
    return Dataset(
        Catalogue(tuple(names), labels.astype(int), splits), planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    )


def _read_folders(files: Files, path: Path) -> Dataset:
    """Reads CIFAR-100 from class folders. Its official labels follow the sorted class names, as ours do."""
    dataset = to_dataset(folders.read(files, path), DataSettings())
    if len(dataset.catalogue.class_names) != CLASS_COUNT or Split.TEST not in dataset.catalogue.splits:
        raise C2PromptError(
            f"{path} does not hold CIFAR-100: it needs train/ and test/ with 100 class folders. "
            "For other images, use --config=folder."
        )
    return replace(dataset, own=False, layout=None)


def _read_binary(content: bytes, path: Path) -> list[np.ndarray]:
    if not content or len(content) % _RECORD_BYTES:
        raise C2PromptError(
            f"{path} is cut off: its {len(content)} bytes are no whole number of records. Get it again."
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES)
    return [records[:, 2:], records[:, 1]]


class _Inert:
    """Stands in for the NumPy objects in CIFAR's pickles. It only stores its arguments, so unpickling runs no code."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def pixels(self) -> np.ndarray:
        if hasattr(self, "state"):
            _, shape, _, fortran, content = self.state
        else:
            content, _, shape, order = self.arguments
            fortran = order == "F"
        content = content.arguments[0] if isinstance(content, _Inert) else content
        content = content.encode("latin-1") if isinstance(content, str) else content
        return np.frombuffer(content, np.uint8).reshape(shape, order="F" if fortran else "C")


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        is_array = module.startswith("numpy") and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if is_array or (module, name) == ("_codecs", "encode"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _unpickle(content: bytes, path: Path, *keys: str) -> list[Any]:
    try:
        entries = _DataOnly(io.BytesIO(content), encoding="latin-1").load()
        return [entries[key].pixels() if isinstance(entries[key], _Inert) else entries[key] for key in keys]
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError) as error:
        raise C2PromptError(f"{path} is not a file of CIFAR-100's Python edition ({error}). Get it again.") from error
