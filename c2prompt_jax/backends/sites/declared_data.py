"""A real federation's data as its server knows it: a catalogue with a row for each declared image, and no pixels."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax.backends.prepared_data import PreparedData, TrainingImages
from c2prompt_jax.backends.sites.roster import Collection, Roster
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.scenarios.plan import join
from c2prompt_jax.scenarios.timeline import Timeline

NO_TASK, HELD_OUT = -1, -2


class Assignment(NamedTuple):
    """What becomes of one of a site's collections."""

    fingerprint: str
    labels: list[int]  # The federation's number for each of its classes.
    tasks: list[int]  # For each class, its task, `HELD_OUT` or `NO_TASK`.
    unlabelled_task: int  # That of its images without labels.


@dataclass(frozen=True, kw_only=True)
class DeclaredData(PreparedData):
    """Rows follow the roster: collection by collection, then by split, then by class."""

    roster: Roster
    site_names: list[str]  # The clients, and after them any sites that only test.
    labels_of: list[np.ndarray] = field(repr=False)  # Of each collection's classes.

    @property
    def has_colour(self) -> bool:
        return any(collection.has_colour for collection in self.roster.collections)

    @cached_property
    def fingerprint(self) -> str:
        return str(self.dataset["fingerprint"])

    @cached_property
    def unlabelled_fingerprint(self) -> dict[str, str]:
        return {}

    @cached_property
    def training_images(self) -> TrainingImages:
        return TrainingImages(self.store, self.catalogue.labels, self.training_form, (self.centre.size,) * 2)

    @cached_property
    def site_of_row(self) -> np.ndarray:
        numbers, collections = {name: site for site, name in enumerate(self.site_names)}, self.roster.collections
        return np.repeat([numbers[each.site] for each in collections], [each.images for each in collections])

    @cached_property
    def assignments(self) -> dict[str, list[Assignment]]:
        """By site."""
        task_of_row = np.full(len(self.catalogue.labels), NO_TASK)
        task_of_row[self.plan.held_out] = HELD_OUT
        for index, task in enumerate(self.plan.tasks):
            task_of_row[join([task.all_train, task.test, task.validation])] = index
        by_site, first = defaultdict(list), 0
        for collection, labels in zip(self.roster.collections, self.labels_of, strict=True):
            classes, _ = rows_of(collection)
            tasks = np.full(len(labels) + 1, NO_TASK)
            tasks[classes] = task_of_row[first : (first := first + collection.images)]
            *of_classes, unlabelled = tasks.tolist()
            by_site[collection.site].append(Assignment(collection.fingerprint, labels.tolist(), of_classes, unlabelled))
        return by_site

    @cached_property
    def outline(self) -> dict[str, Any]:
        """The timeline as sites are told it: without names, and with 1 for every count that is not 0."""
        tasks = [
            replace(
                task,
                name=None,
                class_names=[],
                train_counts=np.minimum(task.train_counts, 1).tolist(),
                test_images=0,
                validation_images=0,
                unlabelled_images=task.unlabelled_images and np.minimum(task.unlabelled_images, 1).tolist(),
            )
            for task in self.timeline.tasks
        ]
        blurred: Timeline = replace(self.timeline, class_names=[""] * len(self.timeline.class_names), tasks=tasks)
        return blurred.to_dict()

    def briefing(self, site: int) -> dict[str, Any]:
        """What a site needs to know of the plan. Every message to it has this, since it remembers none."""
        seeds = zip(self.plan.holdings, self.seed_numbers(self.plan).holdings, strict=True)
        return {
            "key": self.roster.key,
            "client": site,
            "timeline": self.outline,
            "assignments": self.assignments[self.site_names[site]],
            "crop_seeds": [[holding.task, number] for holding, number in seeds if holding.client == site],
        }


def rows_of(collection: Collection) -> tuple[np.ndarray, np.ndarray]:
    """Each image's class among the collection's own, and its split. An unlabelled one has the class after the last."""
    count = len(collection.class_names)
    sizes = [*(size for counts in collection.counts for size in counts), collection.unlabelled]
    splits = [*np.repeat([Split.TRAIN, Split.TEST, Split.VALIDATION], count), Split.UNLABELLED]
    return np.repeat([*np.tile(range(count), 3), count], sizes).astype(int), np.repeat(splits, sizes)
