"""Gathers what a run needs. The steps go from cheap to costly, so that a mistake shows before the long work."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from c2prompt_jax import methods, scenarios
from c2prompt_jax.backbone.loading import Weights, load_weights
from c2prompt_jax.backbone.vit import Architecture
from c2prompt_jax.catalogue import Catalogue
from c2prompt_jax.data import sources
from c2prompt_jax.data.arrays import Arrays
from c2prompt_jax.data.decoding import Centre, CropSource, Form
from c2prompt_jax.data.store import ImageStore
from c2prompt_jax.engine.execution import Workload
from c2prompt_jax.engine.shelf import TrainingImages
from c2prompt_jax.engine.timeline import TaskOutline, Timeline
from c2prompt_jax.methods.interface import Method
from c2prompt_jax.scenarios.plan import Plan, check_plan, join
from c2prompt_jax.settings import Settings
from c2prompt_jax.storage import cache_folder


@dataclass(frozen=True)
class PreparedData:
    catalogue: Catalogue
    plan: Plan
    store: ImageStore
    centre: Centre
    training_form: Form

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
    def fingerprint(self) -> str:
        """Of the pixels and labels of the images that the run uses, in the order in which it is given them."""
        digest = hashlib.sha256()
        for rows in [*(holding.rows for holding in self.plan.holdings), *self.plan.tested]:
            digest.update(repr([self.store.digests(rows).tolist(), self.catalogue.labels[rows].tolist()]).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    weights: Weights
    data: PreparedData
    method: Method

    def workload(self, plan: Plan) -> Workload:
        method, architecture = self.method, self.weights.backbone.architecture
        return Workload(
            plan,
            self.settings.train,
            architecture,
            self.data.training_images.shape,
            method.first_block,
            method.label_token_count,
        )


def prepare_experiment(settings: Settings, arrays: Arrays | None = None, revision: str | None = None) -> Experiment:
    check_data_settings(settings, arrays)
    weights = load_weights(settings.backbone, revision)
    architecture = weights.backbone.architecture
    jax.eval_shape(build_method(settings, _SMALLEST_TIMELINE, architecture).init)
    data = prepare_data(settings, arrays)
    return Experiment(settings, weights, data, build_method(settings, data.timeline, architecture))


def check_data_settings(settings: Settings, arrays: Arrays | None = None) -> None:
    if arrays is None and (class_count := sources.check(settings.data)):
        scenarios.find(settings.scenario.name).check(settings.scenario, class_count)


def prepare_data(settings: Settings, arrays: Arrays | None = None) -> PreparedData:
    """Gets the data, plans the tasks, and decodes the images that they use."""
    scenario = scenarios.find(settings.scenario.name)
    dataset = sources.open_dataset(settings.data, settings.runtime, arrays)
    if dataset.catalogue.sites is None:
        scenario.check(settings.scenario, len(dataset.catalogue.class_names))

    centre = Centre.of(settings.data, settings.backbone.image_size)
    training_form = CropSource(2 * centre.size) if settings.train.augment == "crop" else centre
    store = ImageStore(dataset.images, cache_folder(settings.runtime))
    catalogue = sources.complete_splits(dataset, store, settings.data, [centre, training_form])
    plan = scenario.plan(settings.scenario, catalogue, settings.seed)
    check_plan(plan, catalogue)

    needs: dict[Form, list[np.ndarray]] = {centre: plan.tested}
    needs[training_form] = needs.get(training_form, []) + [holding.rows for holding in plan.holdings]
    store.prepare({form: join(parts) for form, parts in needs.items()})
    return PreparedData(catalogue, plan, store, centre, training_form)


def build_method(settings: Settings, timeline: Timeline, backbone: Architecture) -> Method:
    method: Method = methods.find(settings.method.name).build(settings.method, timeline.federation(settings, backbone))
    return method


# Lets a method check its settings against the backbone before any data is fetched.
_SMALLEST_TIMELINE = Timeline(
    ["a", "b"], [TaskOutline(None, [0, 1], ["a", "b"], 0, 0, [0], [[1, 1]], 1, 0)], 1, 1, 1, 2
)
