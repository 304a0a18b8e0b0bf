"""The images of a simulation: which there are, who holds them when, and where they are stored."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note
from c2prompt_jax.data.catalogue import Catalogue
from c2prompt_jax.data.decoding import Centre, CropSource, Form
from c2prompt_jax.data.joined import JoinedStore, Store, join_catalogues
from c2prompt_jax.scenarios.plan import Plan, join
from c2prompt_jax.scenarios.repeats import NO_REPEATS
from c2prompt_jax.scenarios.timeline import TaskOutline, Timeline

_SAMPLED = 32
_CHANCE_DUPLICATES = 0.01  # Public datasets have a few images that come twice, under different classes.


class SeedNumbers(NamedTuple):
    """What draws depend on. A real site is the only client of its own plan, but draws as the client that it is."""

    first_client: int
    holdings: list[int]  # For their fixed crops.

    @classmethod
    def of(cls, plan: Plan, is_private: bool) -> "SeedNumbers":
        """Holdings are counted without those of empty clients, so in a private run one would move the others'."""
        by_place = [holding.task * plan.clients + holding.client for holding in plan.holdings]
        return cls(0, by_place if is_private else list(range(len(by_place))))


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
    is_private: bool = False  # If so, nothing here that a run stores depends on a training image.

    @cached_property
    def timeline(self) -> Timeline:
        """As the server knows it."""
        held = self.held_timeline
        if not self.is_private:
            return held
        return replace(held, tasks=list(map(TaskOutline.public, held.tasks, self.plan.tasks)), repeats=NO_REPEATS)

    @cached_property
    def held_timeline(self) -> Timeline:
        """With the clients' real counts."""
        return Timeline.of(self.plan, self.catalogue)

    def seed_numbers(self, plan: Plan) -> SeedNumbers:
        return SeedNumbers.of(plan, self.is_private)

    @cached_property
    def training_images(self) -> TrainingImages:
        shape = self.centre.size, self.centre.size
        if isinstance(self.training_form, CropSource):
            largest = self.store.shapes(join([holding.rows for holding in self.plan.holdings])).max(0)
            shape = tuple(np.minimum(largest, self.training_form.limit).tolist())
        return TrainingImages(self.store, self.catalogue.labels, self.training_form, shape)

    @cached_property
    def sample(self) -> np.ndarray:
        """A few training images, from all over the run, as they are stored. A private run gives test images."""
        rows, form, shape = join([holding.rows for holding in self.plan.holdings]), *self.training_images[2:]
        if self.is_private:
            rows, form, shape = join(self.plan.tested), self.centre, (self.centre.size, self.centre.size)
        return self.store.load(rows[:: -(-len(rows) // _SAMPLED)], form, shape)

    @property
    def has_colour(self) -> bool:
        return bool((self.sample != self.sample[..., :1]).any())

    @cached_property
    def fingerprint(self) -> str:
        """Of the pixels and labels of the labelled images that the run uses, in the order in which it is given them."""
        digest, trained = hashlib.sha256(), () if self.is_private else self.plan.labelled_holdings
        for rows in [*(holding.rows for holding in trained), *self.plan.tested]:
            digest.update(repr([self.store.digests(rows).tolist(), self.catalogue.labels[rows].tolist()]).encode())
        return digest.hexdigest()

    @cached_property
    def unlabelled_fingerprint(self) -> dict[str, str]:
        """It is kept apart, so that a run which adapts to these images is paired with one that ignores them."""
        rows = join([rows for _, rows in self.plan.unlabelled_holdings])
        digest = hashlib.sha256(repr(self.store.digests(rows).tolist()).encode()).hexdigest()
        return {"unlabelled": digest} if len(rows) else {}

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
        if self.is_private:
            _refuse_relabelled(self.plan, plan, store, catalogue.labels)
        both = hashlib.sha256(repr([self.dataset, sequel.dataset]).encode()).hexdigest()
        images = self.dataset["images"] + sequel.dataset["images"] if self.is_private else len(catalogue.labels)
        dataset = {"fingerprint": both, "images": images}
        return replace(self, catalogue=catalogue, plan=plan, store=store, dataset=dataset)


def _refuse_relabelled(earlier: Plan, joined: Plan, store: Store, labels: np.ndarray) -> None:
    """The budget of a private run is kept by class, so an image under another class would start with a new one."""
    before, after = (
        join([task.all_train for task in tasks]) for tasks in (earlier.tasks, joined.tasks[len(earlier.tasks) :])
    )
    class_of = dict(zip(store.digests(before).tolist(), labels[before], strict=True))
    pairs = zip(store.digests(after).tolist(), labels[after], strict=True)
    if np.mean([class_of.get(digest, label) != label for digest, label in pairs]) > _CHANCE_DUPLICATES:
        raise C2PromptError(
            "This run trains on images of the private run that it continues, under other classes, which "
            "privacy.epsilon would not count. Give them their earlier class names, or leave them out."
        )
