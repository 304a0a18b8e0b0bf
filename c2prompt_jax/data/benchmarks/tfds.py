"""Datasets that TensorFlow Datasets has prepared, read without TensorFlow."""

import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.messages import note, some
from c2prompt_jax.base.settings import DataSettings, RuntimeSettings
from c2prompt_jax.base.storage import local_path
from c2prompt_jax.base.text import natural_key
from c2prompt_jax.data.benchmarks import domainnet, imagenet_r
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset, Encoded
from c2prompt_jax.data.download import announce
from c2prompt_jax.data.splits import SPLIT_NAMES, settle_splits

PREFIX = "tfds:"


class _Record(NamedTuple):
    split: str
    name: str
    label: int
    read: Callable[[], bytes]


def plain_name(name: str) -> str:
    """The dataset's name without the `tfds:` prefix and without a version."""
    return name.removeprefix(PREFIX).partition(":")[0]


def read(settings: DataSettings, runtime: RuntimeSettings) -> Dataset:
    name = settings.name.removeprefix(PREFIX)
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):  # TFDS would fetch a namespace's code, and run it.
        raise C2PromptError(
            f"data.name is {settings.name!r}, but must be as in tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:1.0.0."
        )
    root = local_path(settings.path or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets", "TFDS's data folder")
    if plain_name(name) == "domainnet":
        domains = domainnet.chosen_domains(settings)
        folders = _prepared([name.replace("domainnet", f"domainnet/{domain}") for domain in domains], root, runtime)
        scanned = [_scan(folder) for folder in folders]
        dataset = _as_dataset(scanned[0][0], [record for _, records in scanned for record in records], name)
        row_domains = np.repeat(domains, [len(records) for _, records in scanned])
        return replace(dataset, catalogue=replace(dataset.catalogue, domains=row_domains))
    class_names, records = _scan(_prepared([name], root, runtime)[0])
    if plain_name(name) == "imagenet_r":
        return imagenet_r.assemble(
            {record.name: record.read for record in records}, imagenet_r.locate_lists(root, runtime), root
        )
    return _as_dataset(class_names, records, name)


def _as_dataset(class_names: list[str], records: list[_Record], name: str) -> Dataset:
    present = sorted({record.split for record in records})
    if len(present) > 1 and (skipped := [split for split in present if split not in SPLIT_NAMES]):
        note(f"Skipped the splits {some(skipped)} of {name}.")
    records = [record for record in records if record.label >= 0 and (len(present) == 1 or record.split in SPLIT_NAMES)]
    if not records:
        raise C2PromptError(f"{name} has no labelled images in a train, test or validation split.")
    splits = settle_splits([SPLIT_NAMES[record.split] if len(present) > 1 else Split.TRAIN for record in records], name)
    catalogue = Catalogue(tuple(class_names), np.array([record.label for record in records]), splits)
    return Dataset(catalogue, Encoded([record.name for record in records], lambda row: records[row].read()))


def _prepared(names: list[str], root: Path, runtime: RuntimeSettings) -> list[Path]:
    if missing := [name for name in names if _find(name, root) is None]:
        _prepare(missing, root, runtime)
    return [found for name in names if (found := _find(name, root))]


def _find(name: str, root: Path) -> Path | None:
    """The newest prepared version of `name`, which may be `NAME`, `NAME/CONFIG` or either with `:VERSION`."""
    if (root / "dataset_info.json").exists():
        raise C2PromptError("data.path is one version of a dataset. Give TFDS's data folder, which holds the datasets.")
    folder, _, version = name.partition(":")
    version = version or "*.*.*"
    found = [*(root / folder).glob(f"{version}/dataset_info.json")] or [
        *(root / folder).glob(f"*/{version}/dataset_info.json")
    ]
    folders = [file.parent for file in found if "incomplete" not in file.parent.name]
    if len(configs := sorted({f"{PREFIX}{path.parent.relative_to(root)}" for path in folders})) > 1:
        raise C2PromptError(f"{root} has several configs of {name}. Set data.name to one of {', '.join(configs)}.")
    return max(folders, key=lambda path: natural_key(path.name), default=None)


def _prepare(names: list[str], root: Path, runtime: RuntimeSettings) -> None:
    if not (find_spec("tensorflow") and find_spec("importlib_resources")):
        raise C2PromptError(
            f"TensorFlow Datasets has not prepared {some(names)} in {root}. Give the folder that has it as data.path, "
            "or run pip install '.[tfds-prepare]' in the c2prompt_jax checkout and repeat this command to prepare it."
        )
    import tensorflow as tf
    import tensorflow_datasets as tfds

    for accelerator in ("GPU", "TPU"):
        tf.config.set_visible_devices([], accelerator)
    try:
        builders = [tfds.builder(name, data_dir=root, file_format="array_record") for name in names]
        announce(sum(map(_download_size, builders)), root, runtime)
        for builder in builders:
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except C2PromptError:
        raise
    except Exception as error:  # Each dataset brings code of its own.
        raise C2PromptError(
            f"TensorFlow Datasets could not prepare {some(names)}: {type(error).__name__}: {first_line(error)}"
        ) from error


def _download_size(builder: Any) -> int:
    if builder.name == "domainnet":  # Each of its configs lists the files of all.
        return domainnet.remote(f"{builder.builder_config.name}.zip").size
    return sum(int(info.size) for info in (builder.url_infos or {}).values())


def _scan(folder: Path) -> tuple[list[str], list[_Record]]:
    """Reads every record once, for its label and name."""
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(folder)
    features = builder.info.features
    image, label = (_feature(builder, kind) for kind in (tfds.features.Image, tfds.features.ClassLabel))
    # Pillow gets the bytes, since TFDS without TensorFlow misreads palette and CMYK images.
    undecoded = {key: tfds.decode.SkipDecoding() for key in features if isinstance(features[key], tfds.features.Image)}
    parse = partial(features.deserialize_example_np, decoders=undecoded)

    def read_image(read_record: Callable[[], bytes]) -> bytes:
        return bytes(parse(read_record())[image])

    records = []
    try:
        for split in builder.info.splits:
            for index, read_record in enumerate(_readers(builder, split)):
                example = parse(read_record())
                name = example.get("file_name", example.get("id"))
                name = name.decode() if isinstance(name, bytes) else f"{builder.info.full_name}/{split}/{index:09}"
                records.append(_Record(split, name, int(example[label]), partial(read_image, read_record)))
    except Exception as error:  # Each file format has errors of its own.
        raise C2PromptError(
            f"Cannot read {folder} ({type(error).__name__}: {error}). If it is damaged, prepare it again."
        ) from error
    return features[label].names, sorted(records, key=lambda record: record[:2])


def _feature(builder: Any, kind: type) -> str:
    features = builder.info.features
    preferred = [key for key in builder.info.supervised_keys or () if isinstance(key, str)]
    for key in [*preferred, "image", "label", *features]:
        if key in features and isinstance(features[key], kind):
            return str(key)
    raise C2PromptError(f"{builder.name} is no image-classification dataset: it has no {kind.__name__} feature.")


def _readers(builder: Any, split: str) -> Iterator[Callable[[], bytes]]:
    import tensorflow_datasets as tfds

    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        for shard in builder.info.splits[split].filepaths:
            yield from _tfrecord_readers(Path(shard))
        return
    source = builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
    lock = threading.Lock()

    def read_record(index: int) -> bytes:
        with lock:
            return bytes(source[index])

    yield from (partial(read_record, index) for index in range(len(source)))


def _tfrecord_readers(path: Path) -> Iterator[Callable[[], bytes]]:
    """TFDS needs TensorFlow for these. A record is a length (8 bytes), a checksum (4), content and a checksum (4)."""

    def read_at(offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)

    offset, end = 0, path.stat().st_size
    while offset < end:
        (size,) = struct.unpack("<Q", read_at(offset, 8))
        if offset + 16 + size > end:
            raise EOFError(f"{path.name} is cut off")
        yield partial(read_at, offset + 12, size)
        offset += 16 + size
