"""Gets the data, plans the tasks, and decodes the images that they use."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax import scenarios
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.reuse import reused
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.storage import cache_folder
from c2prompt_jax.data import sources
from c2prompt_jax.data.catalogue import Catalogue
from c2prompt_jax.data.decoding import Centre, CropSource, Form
from c2prompt_jax.data.joined import JoinedStore, Store, join_catalogues
from c2prompt_jax.data.own.arrays import Arrays
from c2prompt_jax.data.store import ImageStore
from c2prompt_jax.federation.participation import with_participation
from c2prompt_jax.scenarios.plan import Plan, check_plan, join
from c2prompt_jax.scenarios.timeline import Timeline

_SAMPLED, _BLACK_BELOW = 32, 16  # 12-bit values in a 16-bit file stay below that.


class TrainingImages(NamedTuple):
    store: Store
    labels: np.ndarray  # Real classes, by row of the catalogue.
    form: Form
    shape: tuple[int, int]  # That every stored image fits in.


@dataclass(frozen=True)
class PreparedData:
    catalogue: Catalogue
    plan: Plan
    store: Store
    centre: Centre
    training_form: Form
    dataset: dict[str, Any]  # The `fingerprint` and number of `images` of all the data, whatever the seed takes of it.

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.of(self.plan, self.catalogue)

    @cached_property
    def training_images(self) -> TrainingImages:
        shape = self.centre.size, self.centre.size
        if isinstance(self.training_form, CropSource):
            largest = self.store.shapes(join([holding.rows for holding in self.plan.holdings])).max(0)
            shape = tuple(np.minimum(largest, self.training_form.limit).tolist())
        return TrainingImages(self.store, self.catalogue.labels, self.training_form, shape)

    @cached_property
    def sample(self) -> np.ndarray:
        """A few training images, from all over the run, as they are stored."""
        rows, images = join([holding.rows for holding in self.plan.holdings]), self.training_images
        return self.store.load(rows[:: -(-len(rows) // _SAMPLED)], images.form, images.shape)

    @property
    def has_colour(self) -> bool:
        return bool((self.sample != self.sample[..., :1]).any())

    @cached_property
    def fingerprint(self) -> str:
        """Of the pixels and labels of the images that the run uses, in the order in which it is given them."""
        digest = hashlib.sha256()
        for rows in [*(holding.rows for holding in self.plan.holdings), *self.plan.tested]:
            digest.update(repr([self.store.digests(rows).tolist(), self.catalogue.labels[rows].tolist()]).encode())
        return digest.hexdigest()

    def followed_by(self, sequel: "PreparedData") -> "PreparedData":
        first_row = len(self.catalogue.labels)
        catalogue, labels = join_catalogues(self.catalogue, sequel.catalogue)
        plan, store = (
            self.plan.followed_by(sequel.plan, first_row, labels),
            JoinedStore(self.store, sequel.store, first_row),
        )
        trained, tested = store.digests(join([task.all_train for task in plan.tasks])), store.digests(join(plan.tested))
        if leaked := len(np.intersect1d(trained, tested)):
            note(f"{leaked} images are trained on in one task and tested in another, which flatters the results.")
        both = hashlib.sha256(repr([self.dataset, sequel.dataset]).encode()).hexdigest()
        dataset = {"fingerprint": both, "images": len(catalogue.labels)}
        return replace(self, catalogue=catalogue, plan=plan, store=store, dataset=dataset)


def check_data_settings(settings: Settings, arrays: Arrays | None = None) -> None:
    cache_folder(settings.runtime)  # Refuses a URL.
    if arrays is None and (class_count := sources.check(settings.data)):
        scenarios.find(settings.scenario.name).check(settings.scenario, class_count)


def prepare_data(settings: Settings, arrays: Arrays | None = None, as_first_release: bool = False) -> PreparedData:
    scenario, by_domain = scenarios.find(settings.scenario.name), settings.scenario.name == "domains"
    centre = Centre.of(settings.data, settings.backbone.image_size)
    training_form = CropSource(2 * centre.size) if settings.train.augment == "crop" else centre

    def check_scenario(catalogue: Catalogue) -> None:
        if catalogue.sites is None:
            scenario.check(settings.scenario, len(catalogue.class_names))

    def read() -> tuple[ImageStore, Catalogue, dict[str, Any]]:
        if as_first_release and sources.is_own(settings.data, arrays):
            dataset = sources.open_as_first_release(settings.data, settings.runtime, arrays)
        else:
            dataset = sources.open_dataset(settings.data, settings.runtime, arrays, by_domain)
        check_scenario(dataset.catalogue)  # Before any image is decoded.
        store = ImageStore(dataset.images, cache_folder(settings.runtime), settings.data.pixel_range)
        catalogue = sources.complete_splits(dataset, store, settings.data, [centre, training_form])
        return store, catalogue, _describe(catalogue, store, dataset.own)

    key = settings.data, cache_folder(settings.runtime), id(arrays), by_domain, as_first_release
    store, catalogue, description = reused(key, read)
    check_scenario(catalogue)
    plan = scenario.plan(settings.scenario, catalogue, settings.seed)
    check_plan(plan, catalogue)
    plan = with_participation(plan, settings.federation)

    needs: dict[Form, list[np.ndarray]] = {centre: plan.tested}
    needs[training_form] = needs.get(training_form, []) + [holding.rows for holding in plan.holdings]
    store.prepare({form: join(parts) for form, parts in needs.items()})
    data = PreparedData(catalogue, plan, store, centre, training_form, description)
    if 2 * (black := int((data.sample.max((1, 2, 3)) < _BLACK_BELOW).sum())) > len(data.sample):
        note(
            f"{black} of {len(data.sample)} sampled images come out black. If their values fill only part of their "
            "type, as those of 16-bit scans do, give the values of black and white, as in data.pixel_range=0,4095."
        )
    return data


def _describe(catalogue: Catalogue, store: ImageStore, own: bool) -> dict[str, Any]:
    """A benchmark's pixels are left out, since only those in use are read."""
    rows = np.arange(len(catalogue.labels)) if catalogue.order is None else catalogue.order
    columns = [catalogue.labels, catalogue.splits, catalogue.sites, catalogue.phases, catalogue.domains]
    content = (
        [column[rows].tolist() for column in columns if column is not None],
        store.digests(rows).tolist() if own else None,
    )
    return {"fingerprint": hashlib.sha256(repr(content).encode()).hexdigest(), "images": len(rows)}
