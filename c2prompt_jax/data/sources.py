"""Opens the dataset that the settings name, and completes its splits."""

from dataclasses import replace

import numpy as np

from c2prompt_jax.catalogue import Catalogue, Split
from c2prompt_jax.data import arrays, cifar, domain_folders, domainnet, fashion, folders, imagenet_r, table, tfds
from c2prompt_jax.data.dataset import Dataset
from c2prompt_jax.data.decoding import Form
from c2prompt_jax.data.files import existing
from c2prompt_jax.data.splits import report_leaks, set_aside
from c2prompt_jax.data.store import ImageStore
from c2prompt_jax.errors import C2PromptError, unknown
from c2prompt_jax.messages import note
from c2prompt_jax.settings import DataSettings, RuntimeSettings
from c2prompt_jax.storage import cache_folder

_KNOWN = {"cifar100": cifar, "domainnet": domainnet, "fashion_mnist_small": fashion, "imagenet_r": imagenet_r}
_OWN = {"folder": "FOLDER, an archive or a CSV file", "domain_folders": "FOLDER of <domain>/<class>/<image>"}


def check(settings: DataSettings) -> int | None:
    """Refuses an unknown name or a missing path at once. Returns the number of classes, if the name tells it."""
    name = tfds.plain_name(settings.name) if settings.name.startswith(tfds.PREFIX) else settings.name
    if settings.name.startswith(tfds.PREFIX):
        return _KNOWN[name].CLASS_COUNT if name in _KNOWN else None
    if name not in (*_KNOWN, *_OWN):
        raise unknown("data.name", name, [*_KNOWN, *_OWN, f"{tfds.PREFIX}NAME"])
    if settings.path is not None:
        existing(settings.path)
    elif name in _OWN:
        raise C2PromptError(f"Say where the images are: --config.data.path={_OWN[name]}.")
    return _KNOWN[name].CLASS_COUNT if name in _KNOWN else None


def open_dataset(settings: DataSettings, runtime: RuntimeSettings, given: arrays.Arrays | None = None) -> Dataset:
    """Lists the images and their labels, downloading if need be. No image file is decoded yet."""
    if given is not None:
        return arrays.read(given)
    check(settings)
    if settings.name.startswith(tfds.PREFIX):
        return tfds.read(settings, runtime)
    if settings.name in _KNOWN:
        return _KNOWN[settings.name].read(settings, runtime)
    path = existing(str(settings.path))
    if settings.name == "domain_folders":
        return domain_folders.read(path, settings.domains, cache_folder(runtime))
    if path.is_file() and path.suffix.lower() in table.EXTENSIONS:
        return table.read(path)
    return folders.read(path, cache_folder(runtime))


def complete_splits(dataset: Dataset, store: ImageStore, settings: DataSettings, forms: list[Form]) -> Catalogue:
    """The catalogue with every image in a split. A user's own images are all decoded for this, into `forms`."""
    catalogue, digests_of = dataset.catalogue, store.quick_digests
    if dataset.own:
        everything, digests_of = np.arange(len(catalogue.labels)), store.digests
        store.prepare(dict.fromkeys(forms, everything))
        digests = store.digests(everything)
        catalogue = replace(catalogue, order=np.lexsort([catalogue.labels, digests]))
        report_leaks(catalogue, digests, store.names)

    def split(source: Split, target: Split, share: float) -> Catalogue:
        return set_aside(catalogue, digests_of(catalogue.rows(source)), source, target, share, settings.split_seed)

    if (catalogue.splits == Split.UNDECIDED).any():
        catalogue = split(Split.UNDECIDED, Split.TEST, settings.test_share)
    if settings.validation_share and (catalogue.splits == Split.VALIDATION).any():
        note("The data has validation images of its own, so data.validation_share sets no more aside.")
    elif settings.validation_share:
        catalogue = split(Split.TRAIN, Split.VALIDATION, settings.validation_share)
    return catalogue
