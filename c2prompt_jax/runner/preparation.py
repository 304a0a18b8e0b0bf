"""Gets the data, plans the tasks, and decodes the images that they use."""

import hashlib
from typing import Any, cast

import numpy as np

from c2prompt_jax import methods, scenarios
from c2prompt_jax.backends.prepared_data import PreparedData
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.reuse import reused
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.storage import cache_folder
from c2prompt_jax.data import sources
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.decoding import Centre, CropSource, Form
from c2prompt_jax.data.joined import Store
from c2prompt_jax.data.own.arrays import Arrays
from c2prompt_jax.data.stamped import StampedStore
from c2prompt_jax.data.store import ImageStore
from c2prompt_jax.federation.backdoor import with_backdoor
from c2prompt_jax.federation.modes import MODES
from c2prompt_jax.federation.participation import with_participation
from c2prompt_jax.federation.privacy.refusals import check_images
from c2prompt_jax.scenarios.plan import Plan, check_plan, join

_BLACK_BELOW = 16  # 12-bit values in a 16-bit file stay below that.


def check_data_settings(settings: Settings, arrays: Arrays | None = None) -> None:
    cache_folder(settings.runtime)  # Refuses a URL.
    if arrays is None and (class_count := sources.check(settings.data)):
        scenarios.find(settings.scenario.name).check(settings.scenario, class_count)


def forms_of(settings: Settings) -> tuple[Centre, Form]:
    """How test images and training images are stored."""
    centre = Centre.of(settings.data, settings.backbone.image_size)
    return centre, CropSource(2 * centre.size) if settings.train.augment == "crop" else centre


def prepare_data(settings: Settings, arrays: Arrays | None = None, as_first_release: bool = False) -> PreparedData:
    scenario, by_domain = scenarios.find(settings.scenario.name), settings.scenario.name == "domains"
    (centre, training_form), is_private = forms_of(settings), settings.privacy.is_on

    def check_scenario(catalogue: Catalogue) -> None:
        if catalogue.sites is None:
            scenario.check(settings.scenario, len(catalogue.class_names))
            if settings.scenario.name == "class_incremental":  # Refuses an unknown name in scenario.class_order.
                scenario.task_classes(settings.scenario, catalogue, settings.seed)

    def read() -> tuple[ImageStore, Catalogue, dict[str, Any]]:
        if as_first_release and sources.is_own(settings.data, arrays):
            dataset = sources.open_as_first_release(settings.data, settings.runtime, arrays)
        else:
            dataset = sources.open_dataset(settings.data, settings.runtime, arrays, by_domain)
        check_scenario(dataset.catalogue)  # Before any image is decoded.
        store = ImageStore(dataset.images, cache_folder(settings.runtime), settings.data.pixel_range)
        catalogue = sources.complete_splits(dataset, store, settings.data, [centre, training_form])
        return store, catalogue, _describe(catalogue, store, dataset.own, is_private)

    key = settings.data, cache_folder(settings.runtime), id(arrays), by_domain, as_first_release, is_private
    store, catalogue, description = reused(key, read)
    check_scenario(catalogue)
    plan = plan_tasks(settings, catalogue)
    participation, images = MODES[settings.federation.mode].participation(settings), cast(Store, store)
    plan = with_participation(plan, settings.federation, participation.flipped_clients)
    if participation.backdoor_clients:
        size = len(catalogue.labels)
        plan, catalogue, originals = with_backdoor(plan, catalogue, participation, settings.seed)
        images = StampedStore(store, size, originals)
    plan = with_unlabelled(plan, settings)

    needs: dict[Form, list[np.ndarray]] = {centre: plan.tested}
    for form in {training_form, centre} if settings.train.cached_queries else {training_form}:
        needs[form] = needs.get(form, []) + [holding.rows for holding in plan.holdings]
    images.prepare({form: join(parts) for form, parts in needs.items()})
    data = PreparedData(catalogue, plan, images, centre, training_form, description, is_private)
    if 2 * (black := int((data.sample.max((1, 2, 3)) < _BLACK_BELOW).sum())) > len(data.sample):
        note(
            f"{black} of {len(data.sample)} sampled images come out black. If their values fill only part of their "
            "type, as those of 16-bit scans do, give the values of black and white, as in data.pixel_range=0,4095."
        )
    return data


def plan_tasks(settings: Settings, catalogue: Catalogue) -> Plan:
    plan = scenarios.find(settings.scenario.name).plan(settings.scenario, catalogue, settings.seed)
    if settings.privacy.is_on:
        follows_images = catalogue.sites is not None and (plan.task_known or catalogue.phases is not None)
        plan = plan.public(len(catalogue.class_names) if follows_images else None)
        check_images(plan, settings)
    check_plan(plan, catalogue)
    return plan


def with_unlabelled(plan: Plan, settings: Settings) -> Plan:
    if not plan.unlabelled:
        return plan
    if settings.federation.mode != "federated" or not methods.find(settings.method.name).uses_unlabelled(
        settings.method
    ):
        note(f"This run has no use for the {len(join(plan.unlabelled)):,} images without labels, so they are left out.")
        return plan
    if settings.evaluation.references:
        raise C2PromptError(
            "evaluation.references trains each task alone, which a client without labels cannot. Unset it."
        )
    return plan.with_unlabelled_clients()


def _describe(catalogue: Catalogue, store: ImageStore, own: bool, is_private: bool) -> dict[str, Any]:
    """A benchmark's pixels are left out, since only those in use are read. A private run describes its test images."""
    rows = np.arange(len(catalogue.labels)) if catalogue.order is None else catalogue.order
    rows = catalogue.rows(Split.TEST) if is_private else rows
    columns = [catalogue.labels, catalogue.splits, catalogue.sites, catalogue.phases, catalogue.domains]
    content = (
        [column[rows].tolist() for column in columns if column is not None],
        store.digests(rows).tolist() if own else None,
    )
    return {"fingerprint": hashlib.sha256(repr(content).encode()).hexdigest(), "images": len(rows)}
