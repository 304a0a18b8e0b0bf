"""Opens the dataset that the settings name, and completes its splits."""

from dataclasses import fields, replace

import numpy as np

from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.messages import note, say, some
from c2prompt_jax.base.settings import DataSettings, RuntimeSettings
from c2prompt_jax.base.storage import cache_folder
from c2prompt_jax.data import fashion
from c2prompt_jax.data.benchmarks import cifar, domainnet, imagenet_r, tfds
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset, without_classes
from c2prompt_jax.data.decoding import Form
from c2prompt_jax.data.files import existing
from c2prompt_jax.data.own import arrays, first_reading, layouts
from c2prompt_jax.data.own.columns import stated_columns
from c2prompt_jax.data.own.listing import to_dataset
from c2prompt_jax.data.splits import report_leaks, set_aside
from c2prompt_jax.data.store import ImageStore

_KNOWN = {"cifar100": cifar, "domainnet": domainnet, "fashion_mnist_small": fashion, "imagenet_r": imagenet_r}
_OWN = {"folder": "FOLDER, an archive or a file of labels", "domain_folders": "FOLDER of <domain>/<class>/<image>"}
_ONLY_FOR_OWN = ("layout", "columns", "image_folder", "missing", "case_sensitive")


def check(settings: DataSettings) -> int | None:
    """Refuses an unknown name or a missing path at once. Returns the number of classes, if the name tells it."""
    is_tfds = settings.name.startswith(tfds.PREFIX)
    name = tfds.plain_name(settings.name) if is_tfds else settings.name
    if not is_tfds and name not in (*_KNOWN, *_OWN):
        raise unknown("data.name", name, [*_KNOWN, *_OWN, f"{tfds.PREFIX}NAME"])
    changed = [each.name for each in fields(settings) if getattr(settings, each.name) != each.default]
    if settings.name not in _OWN and (misplaced := [each for each in changed if each in _ONLY_FOR_OWN]):
        raise C2PromptError(f"data.{misplaced[0]} is for your own data, with data.name=folder, and not for {name}.")
    stated_columns(settings)
    if settings.path is not None and not is_tfds:
        existing(settings.path)
    elif settings.name in _OWN:
        raise C2PromptError(f"Say where the images are: --config.data.path={_OWN[name]}.")
    return _KNOWN[name].CLASS_COUNT if name in _KNOWN else None


def is_own(settings: DataSettings, given: arrays.Arrays | None) -> bool:
    return given is not None or settings.name in _OWN


def open_dataset(
    settings: DataSettings, runtime: RuntimeSettings, given: arrays.Arrays | None = None, by_domain: bool = False
) -> Dataset:
    """Lists the images and their labels, downloading if need be. No image file is decoded yet.

    `by_domain` says that the scenario needs each image's domain.
    """
    if given is not None:
        dataset = to_dataset(arrays.read(given), settings)
    elif check(settings) is None and settings.name in _OWN:
        path, by_domain = existing(str(settings.path)), by_domain or settings.name == "domain_folders"
        dataset = to_dataset(layouts.read(path, settings, by_domain, cache_folder(runtime)), settings)
    else:
        dataset = (tfds if settings.name.startswith(tfds.PREFIX) else _KNOWN[settings.name]).read(settings, runtime)
    dataset = without_classes(dataset, settings.exclude) if settings.exclude else dataset
    _check_classes(dataset)
    return dataset


def open_as_first_release(settings: DataSettings, runtime: RuntimeSettings, given: arrays.Arrays | None) -> Dataset:
    if given is not None:
        return first_reading.read_arrays(arrays.read(given))
    return first_reading.read_path(existing(str(settings.path)), settings, cache_folder(runtime))


def _check_classes(dataset: Dataset) -> None:
    catalogue = dataset.catalogue
    if len(catalogue.class_names) < 2:
        raise C2PromptError(
            f"The data has images of only one class ({some(catalogue.class_names)}), and at least 2 are needed."
        )
    is_tested = np.isin(catalogue.splits, (Split.TEST, Split.VALIDATION))
    trained, tested = (np.unique(catalogue.labels[rows]) for rows in (~is_tested, is_tested))
    if len(tested) and not np.isin(tested, trained).any():
        names = [some(np.take(catalogue.class_names, labels)) for labels in (tested, trained)]
        raise C2PromptError(
            f"No class of the test images ({names[0]}) is among those of the training images ({names[1]}), so every "
            "answer would be wrong. Name the classes alike, or give only the training images as data.path."
        )


def complete_splits(dataset: Dataset, store: ImageStore, settings: DataSettings, forms: list[Form]) -> Catalogue:
    """The catalogue with every image in a split. A user's own images are all decoded for this, into `forms`."""
    catalogue, digests_of = dataset.catalogue, store.quick_digests
    if dataset.layout:
        classes = f"{len(catalogue.class_names):,} classes ({some(catalogue.class_names)})"
        say(f"Read {len(catalogue.labels):,} images of {classes} from {dataset.layout}.")
    if dataset.own:
        everything, digests_of = np.arange(len(catalogue.labels)), store.digests
        store.prepare(dict.fromkeys(forms, everything))
        digests = store.digests(everything)
        catalogue = replace(catalogue, order=np.lexsort([catalogue.labels, digests]))
        report_leaks(catalogue, digests, store.names)

    def split(source: Split, target: Split, share: float) -> Catalogue:
        return set_aside(catalogue, digests_of(catalogue.rows(source)), source, target, share, settings.split_seed)

    undecided, given = (len(catalogue.rows(each)) for each in (Split.UNDECIDED, Split.TEST))
    if undecided:
        catalogue = split(Split.UNDECIDED, Split.TEST, settings.test_share)
        drawn = len(catalogue.rows(Split.TEST)) - given
        say(f"{undecided:,} images come with no split, so {drawn:,} are drawn for testing, by data.test_share.")
    elif dataset.layout:
        say(f"Their own split is used: {len(catalogue.rows(Split.TRAIN)):,} for training and {given:,} for testing.")
    if settings.validation_share and (catalogue.splits == Split.VALIDATION).any():
        note("The data has validation images of its own, so data.validation_share sets no more aside.")
    elif settings.validation_share:
        catalogue = split(Split.TRAIN, Split.VALIDATION, settings.validation_share)
    return catalogue
