"""A site's images: what it declares of them, and how they become its part of the server's plan."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax.backends.prepared_data import PreparedData, SeedNumbers
from c2prompt_jax.backends.sites.declared_data import HELD_OUT, Assignment
from c2prompt_jax.backends.sites.roster import Collection
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.storage import cache_folder
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset
from c2prompt_jax.data.joined import JoinedStore, Store
from c2prompt_jax.data.own import at_site
from c2prompt_jax.data.sources import complete_splits
from c2prompt_jax.data.store import ImageStore
from c2prompt_jax.runner.preparation import forms_of
from c2prompt_jax.scenarios.plan import Plan, Task, join
from c2prompt_jax.scenarios.timeline import Timeline

_SAMPLED = 8
_SPLITS = Split.TRAIN, Split.TEST, Split.VALIDATION, Split.UNLABELLED


class _Held(NamedTuple):
    """The images behind a collection."""

    declared: Collection
    rows: dict[Split, np.ndarray]  # In the site's store.
    classes: dict[Split, np.ndarray]  # Of those rows, among the declared ones.


@dataclass(frozen=True, kw_only=True)
class SiteData(PreparedData):
    """The plan has every task of the federation, with only this site's images, and the site as client 0."""

    federation_timeline: Timeline
    seeds: SeedNumbers
    holding_of_task: dict[int, int]

    @cached_property
    def timeline(self) -> Timeline:
        return self.federation_timeline

    def seed_numbers(self, plan: Plan) -> SeedNumbers:
        return self.seeds


class SiteImages:
    def __init__(self, name: str, path: str, settings: Settings) -> None:
        self._name, self._settings, self._held, self._size = name, settings, list[_Held](), 0
        self._store: Store | None = None
        self._contents = Counter[str]()
        self.has_drawn_split = False
        for dataset in at_site.read(path, settings.data, cache_folder(settings.runtime)):
            self._add(dataset)

    @property
    def collections(self) -> list[Collection]:
        return [held.declared for held in self._held]

    def planned(self, briefing: Mapping[str, Any]) -> SiteData:
        timeline, labels = Timeline.from_dict(briefing["timeline"]), np.zeros(self._size, int)
        rows: defaultdict[tuple[int, Split], list[np.ndarray]] = defaultdict(list)
        for assignment in (Assignment(*each) for each in briefing["assignments"]):
            held = self._find(assignment.fingerprint)
            for split in _SPLITS[:3]:
                labels[held.rows[split]] = np.array(assignment.labels, int)[held.classes[split]]
                tasks = np.array(assignment.tasks, int)[held.classes[split]]
                for task in np.unique(tasks).tolist():
                    rows[task, split].append(held.rows[split][tasks == task])
            rows[assignment.unlabelled_task, Split.UNLABELLED].append(held.rows[Split.UNLABELLED])

        def task_here(index: int) -> Task:
            outline = timeline.tasks[index]
            train, test, validation, unlabelled = (join(rows[index, split]) for split in _SPLITS)
            spans = dict(zip(outline.clients, outline.client_spans, strict=True))
            first, last = spans.get(briefing["client"], (outline.first_phase, outline.last_phase))
            own = {0: unlabelled if len(unlabelled) else train}, test, validation
            task = Task(tuple(outline.classes), outline.first_phase, outline.last_phase, *own, spans={0: (first, last)})
            return replace(task, unlabelled=frozenset({0} if len(unlabelled) else ()))

        counts = 1, timeline.phases, timeline.rounds_per_phase, timeline.task_known
        plan = Plan(tuple(map(task_here, range(len(timeline.tasks)))), *counts, join(rows[HELD_OUT, Split.TEST]))
        holdings, crop_seeds = [each.task for each in plan.holdings], dict(briefing["crop_seeds"])
        assert self._store is not None
        return SiteData(
            Catalogue(tuple(timeline.class_names), labels, np.full(self._size, Split.UNDECIDED)),
            plan if holdings else _with_idle_holding(plan),
            *(self._store, *forms_of(self._settings), {}),
            federation_timeline=timeline,
            seeds=SeedNumbers(briefing["client"], [crop_seeds[task] for task in holdings]),
            holding_of_task={task: index for index, task in enumerate(holdings)},
        )

    def _find(self, fingerprint: str) -> _Held:
        for held in self._held:
            if held.declared.fingerprint == fingerprint:
                return held
        raise C2PromptError("its images are no longer those that it declared")

    def _add(self, dataset: Dataset) -> None:
        settings, splits = self._settings.data, dataset.catalogue.splits
        trains = np.isin(splits, (Split.TRAIN, Split.UNDECIDED)).any()
        store = ImageStore(dataset.images, cache_folder(self._settings.runtime), settings.pixel_range)
        settings = settings if trains else replace(settings, validation_share=0.0)
        catalogue = complete_splits(dataset, store, settings, list(forms_of(self._settings)))
        self.has_drawn_split |= bool((catalogue.splits != splits).any())
        self._held += self._by_phase(catalogue, store)
        self._store = JoinedStore(self._store, store, self._size) if self._store else store
        self._size += len(splits)

    def _by_phase(self, catalogue: Catalogue, store: ImageStore) -> Iterator[_Held]:
        for phase in [None] if catalogue.phases is None else np.unique(catalogue.phases).tolist():
            in_phase = np.ones(len(catalogue.labels), bool) if phase is None else catalogue.phases == phase
            rows = {split: (each := catalogue.rows(split))[in_phase[each]] for split in _SPLITS}
            yield self._hold(phase, rows, catalogue, store)

    def _hold(self, phase: int | None, rows: dict[Split, np.ndarray], catalogue: Catalogue, store: ImageStore) -> _Held:
        """A private run declares nothing of its training images. It has one for each class that it tests."""
        labels, is_private = catalogue.labels, self._settings.privacy.is_on
        shown = _SPLITS[1:3] if is_private else _SPLITS
        present = np.unique(labels[join([rows[split] for split in shown if split != Split.UNLABELLED])])
        if untested := int((~(is_known := np.isin(labels[rows[Split.TRAIN]], present))).sum()):
            note(f"A private run leaves out {untested} training images, whose classes have no test image at this site.")
            rows[Split.TRAIN] = rows[Split.TRAIN][is_known]
        classes = {split: np.searchsorted(present, labels[rows[split]]) for split in _SPLITS[:3]}
        train, test, validation = (
            tuple(np.bincount(each, minlength=len(present)).tolist()) for each in classes.values()
        )
        names, centre = tuple(catalogue.class_names[label] for label in present), forms_of(self._settings)[0]
        content = [(store.digests(rows[split]).tolist(), classes.get(split, present[:0]).tolist()) for split in shown]
        sample = store.load(join([rows[split] for split in shown])[:_SAMPLED], centre, (centre.size, centre.size))
        digest = hashlib.sha256(repr([names, content]).encode()).hexdigest()
        self._contents[digest] += 1  # Phases may share their test images, which are all that a private run shows.
        declared = Collection(
            *(self._name, phase, f"{digest}-{self._contents[digest]}", names),
            *((1,) * len(present) if is_private else train, test, validation),
            unlabelled=0 if is_private else len(rows[Split.UNLABELLED]),
            has_colour=bool((sample != sample[..., :1]).any()),
        )
        return _Held(declared, {split: each + self._size for split, each in rows.items()}, classes)


def _with_idle_holding(plan: Plan) -> Plan:
    """For a site that only tests, since the planner sizes its work by a holding. Nothing ever trains on this one."""
    idle = replace(plan.tasks[0], train={0: np.zeros(1, int)}, unlabelled=frozenset({0}))
    return replace(plan, tasks=(idle, *plan.tasks[1:]))
