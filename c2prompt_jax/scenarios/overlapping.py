"""Powder's protocol: each client has a task of its own, tasks share classes, and clients move on at different times."""

import json
import math
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib import resources
from typing import Literal, NamedTuple

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import ClientCount, Count, Index, PhaseCount, RoundCount, Share
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.scenarios import sites
from c2prompt_jax.scenarios.plan import Plan, Task, check_size, join, last_phases

TASK_KNOWN = True
_COVERAGE = 0.9  # With classes_per_task=None, tasks grow until this share of the classes is in some task.


@dataclass(frozen=True)
class Settings:
    name: str = "overlapping"
    clients: ClientCount = 5
    phases: PhaseCount = 5
    rounds_per_phase: RoundCount = 3
    classes_per_task: Count | None = 20
    share: Share | None = 0.2
    slicing: Literal["by_phase", "disjoint"] = "by_phase"
    switch_share: Share = 0.4
    min_overlap: Index = 0
    draw: Literal["random", "powder", "c2prompt"] = "random"
    max_train_per_class: Count | None = None
    max_test_per_class: Count | None = None


class Start(NamedTuple):
    phase: int
    client: int
    classes: tuple[int, ...]


def check(settings: Settings, class_count: int) -> None:
    check_size(settings.clients, settings.phases)
    size = settings.classes_per_task or class_count
    if not 2 <= size <= class_count:
        raise C2PromptError(
            f"scenario.classes_per_task is {size}, but the data has {class_count} classes. "
            f"Choose from 2 to {class_count}, or None to fit it to the data."
        )
    if settings.min_overlap > size:
        raise C2PromptError(f"scenario.min_overlap is {settings.min_overlap}, more than a task's {size} classes.")
    if settings.slicing == "by_phase" and settings.share and settings.phases > _slice_count(settings.share):
        raise C2PromptError(
            f"scenario.share is {settings.share}, which cuts a class into {_slice_count(settings.share)} slices, but "
            f"each of the {settings.phases} phases needs one. Set scenario.share to at most "
            f"{_largest_share(settings.phases)}, or lower scenario.phases."
        )
    if settings.draw != "random" and (settings.clients > 5 or settings.phases > 5 or not size <= 20 < class_count):
        raise C2PromptError(
            f"scenario.draw={settings.draw} is for ImageNet-R with at most 5 clients, 5 phases and 20 classes a task. "
            "Set scenario.draw=random for anything else."
        )


def plan(settings: Settings, catalogue: Catalogue, seed: int) -> Plan:
    if catalogue.sites is not None:
        return sites.plan(catalogue, settings.rounds_per_phase)
    check(settings, len(catalogue.class_names))
    starts = (
        _draw(settings, len(catalogue.class_names), seed) if settings.draw == "random" else _replay(settings, catalogue)
    )
    train, test, validation = (
        catalogue.by_class(catalogue.rows(s)) for s in (Split.TRAIN, Split.TEST, Split.VALIDATION)
    )
    if not catalogue.listed:
        train = [random_for(seed, "class order", label).permutation(rows) for label, rows in enumerate(train)]

    if catalogue.domains is not None and settings.max_test_per_class:  # Or the cap would keep only the first domain.
        test, validation = (
            [random_for(0, "test order").permutation(rows) for rows in split] for split in (test, validation)
        )

    uses = Counter(label for start in starts for label in start.classes)
    _check_slices(settings, uses, catalogue)
    taken: Counter[int] = Counter()
    tasks = []
    for start, last_phase in zip(starts, last_phases([start[:2] for start in starts], settings.phases), strict=True):
        slices = []
        for label in start.classes:
            share = Fraction(str(settings.share)) if settings.share else Fraction(1, uses[label])
            position = start.phase if settings.share and settings.slicing == "by_phase" else taken[label]
            size = share * len(train[label])
            slices.append(
                train[label][int(position * size) : int((position + 1) * size)][: settings.max_train_per_class]
            )
        taken.update(start.classes)
        tested, validated = (
            join([rows[label][: settings.max_test_per_class] for label in start.classes]) for rows in (test, validation)
        )
        tasks.append(Task(start.classes, start.phase, last_phase, {start.client: join(slices)}, tested, validated))
    return Plan(tuple(tasks), settings.clients, settings.phases, settings.rounds_per_phase)


def _draw(settings: Settings, class_count: int, seed: int) -> list[Start]:
    if settings.classes_per_task is None:
        return _draw_covering(settings, class_count, seed)
    # As in Powder, every (client, phase) has a candidate task. Later tasks may take classes from an untrained one.
    random, candidates = random_for(seed, "task classes"), list[np.ndarray]()
    for _ in range(settings.clients * settings.phases):
        candidates.append(
            _draw_classes(random, candidates, settings.classes_per_task, class_count, settings.min_overlap)
        )
    switching = max(1, round(settings.switch_share * settings.clients))
    starts = []
    for phase in range(settings.phases):
        clients = random_for(seed, "switches", phase).permutation(settings.clients)[: switching if phase else None]
        for client in sorted(clients.tolist()):
            starts.append(Start(phase, client, tuple(candidates[client * settings.phases + phase].tolist())))
    return starts


def _draw_classes(
    random: np.random.RandomState, earlier: list[np.ndarray], size: int, class_count: int, min_overlap: int
) -> np.ndarray:
    if not earlier:
        return random.permutation(class_count)[:size]
    parent = earlier[random.randint(len(earlier))]
    overlap = random.randint(min_overlap, size + 1)
    if overlap == 0:
        return random.permutation(class_count)[:size]
    outside = random.permutation(np.setdiff1d(np.arange(class_count), parent))[: size - overlap]
    return np.concatenate([random.permutation(parent)[: size - len(outside)], outside])


def _draw_covering(settings: Settings, class_count: int, seed: int) -> list[Start]:
    """Draws tasks of half the classes, at most 20, and enlarges them until most classes are in some task."""
    size = max(2, settings.min_overlap, min(20, math.ceil(class_count / 2)))
    while True:
        starts = _draw(replace(settings, classes_per_task=size), class_count, seed)
        if len({label for start in starts for label in start.classes}) >= _COVERAGE * class_count:
            return starts
        size = min(class_count, math.ceil(size * 1.1))


def _replay(settings: Settings, catalogue: Catalogue) -> list[Start]:
    """The ImageNet-R tasks that a released script drew, cut to the settings' clients, phases and task size."""
    tasks = json.loads(resources.files(__package__).joinpath("imagenet_r_tasks.json").read_text())[settings.draw][
        "tasks"
    ]
    labels = {key: label for label, key in enumerate(catalogue.class_keys or catalogue.class_names)}
    if not all(key in labels for task in tasks for key in task["classes"]):
        raise C2PromptError(
            f"scenario.draw={settings.draw} needs ImageNet-R's classes, which are not here. Set scenario.draw=random."
        )
    return sorted(
        Start(
            task["first_phase"],
            task["client"],
            tuple(labels[key] for key in task["classes"][: settings.classes_per_task]),
        )
        for task in tasks
        if task["first_phase"] < settings.phases and task["client"] < settings.clients
    )


def _check_slices(settings: Settings, uses: Counter[int], catalogue: Catalogue) -> None:
    label, needed = uses.most_common(1)[0]
    if settings.slicing == "disjoint" and settings.share and needed > _slice_count(settings.share):
        raise C2PromptError(
            f"The class {catalogue.class_names[label]} is in {needed} tasks, but scenario.share={settings.share} gives "
            f"only {_slice_count(settings.share)} disjoint slices. Set scenario.share to at most "
            f"{_largest_share(needed)}, or to None to divide each class among its tasks, "
            "or set scenario.slicing=by_phase."
        )


def _slice_count(share: float) -> int:
    return math.floor(1 / Fraction(str(share)))


def _largest_share(slices: int) -> float:
    return (10_000 // slices) / 10_000
