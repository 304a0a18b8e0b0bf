"""All clients learn the same tasks of disjoint classes, one after another, from unevenly divided images."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.schema import ClientCount, Count, Index, PhaseCount, Positive, RoundCount
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.base.text import canonical, find_name, tidy
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.equations import partition
from c2prompt_jax.scenarios import sites
from c2prompt_jax.scenarios.plan import Plan, Task, by_client, capped, check_size

TASK_KNOWN = False
_USUAL_PHASES = 10
_FEWEST_CLASSES = 2
_NAMED_ORDERS = ("labels", "seeded")


@dataclass(frozen=True)
class Settings:
    name: str = "class_incremental"
    clients: ClientCount = 10
    phases: PhaseCount | None = 10
    rounds_per_phase: RoundCount = 5
    classes_per_task: Count | None = None
    first_class: Index = 0
    beta: Positive = 0.5
    min_images: Index = 6
    max_train_per_class: Count | None = None
    max_test_per_class: Count | None = None
    class_order: tuple[str, ...] | str = "labels"  # One of _NAMED_ORDERS, or the classes' names or numbers.
    first_task_classes: Count | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_order", _parse_order(self.class_order))


def _parse_order(given: tuple[str, ...] | str | None) -> tuple[str, ...] | str:
    """A config's text arrives split at its commas, so `seeded` arrives as a list of one word."""
    entries = (given,) if isinstance(given, str) else ("labels",) if given is None else tuple(map(tidy, given))
    if len(entries) == 1 and canonical(entries[0]) in _NAMED_ORDERS:
        return canonical(entries[0])
    if len(entries) < _FEWEST_CLASSES:
        raise C2PromptError(
            "scenario.class_order must be labels, seeded, or a list of at least two classes such as 3,1,0,2, "
            f"but is {''.join(entries)!r}."
        )
    if repeated := [entry for entry, count in Counter(entries).items() if count > 1]:
        raise C2PromptError(f"scenario.class_order repeats {some(repeated)}. List each class once.")
    return entries


def check(settings: Settings, class_count: int) -> None:
    _task_sizes(settings, class_count)


def _task_sizes(settings: Settings, class_count: int) -> list[int]:
    """The number of classes in each task. Refuses settings that need more classes than there are."""
    for name in ("classes_per_task", "first_task_classes"):
        if getattr(settings, name) == 1:
            raise C2PromptError(f"scenario.{name} must be at least 2, since a task trains on its own logits.")
    is_listed = not isinstance(settings.class_order, str)
    if is_listed and len(settings.class_order) > class_count:
        raise C2PromptError(
            f"scenario.class_order lists {len(settings.class_order)} classes, but the data has {class_count}. "
            "List each class at most once."
        )
    available = max(0, (len(settings.class_order) if is_listed else class_count) - settings.first_class)
    first = [settings.first_task_classes] if settings.first_task_classes else []
    size, remaining = settings.classes_per_task or _FEWEST_CLASSES, available - sum(first)
    fitting = max(1, len(first) + remaining // size)
    phases = settings.phases or (fitting if settings.classes_per_task else min(fitting, _USUAL_PHASES))
    check_size(settings.clients, phases)
    others = phases - len(first)
    if others * size > remaining:
        tasks = f"A first task of {first[0]} classes and {others} more" if first else f"{phases} tasks"
        source = "scenario.class_order lists" if is_listed else "the data has"
        after = f" from scenario.first_class={settings.first_class} on" if settings.first_class else ""
        raise C2PromptError(
            f"{tasks} of {size} classes need {sum(first) + others * size}, but {source} {available} classes{after}. "
            f"Lower scenario.phases{', scenario.first_task_classes' if first else ''} or scenario.classes_per_task"
            f"{', or list more classes' if is_listed else ''}."
        )
    if settings.classes_per_task or not others:
        return first + [size] * others
    return first + [int(count) for count in np.bincount(partition.consecutive(np.arange(remaining), others))]


def task_classes(settings: Settings, catalogue: Catalogue, seed: int) -> list[tuple[int, ...]]:
    """The labels of each task's classes, in rising order within a task. This needs no image and no split."""
    class_count = len(catalogue.class_names)
    ends = np.cumsum(_task_sizes(settings, class_count))
    if settings.class_order == "labels":
        order = np.arange(class_count)
    elif settings.class_order == "seeded":
        order = random_for(seed, "order of classes").permutation(class_count)
    else:
        order = np.array(_listed_labels(settings.class_order, catalogue))
    return [tuple(sorted(part.tolist())) for part in np.split(order[settings.first_class :], ends)[:-1]]


def _listed_labels(entries: Iterable[str], catalogue: Catalogue) -> list[int]:
    """An entry is a class's name, its published id or its label. Where all names are numbers, it is never a label."""
    names = catalogue.class_names
    known = {key: label for label, key in enumerate(catalogue.class_keys or ())}
    known |= {name: label for label, name in enumerate(names)}
    takes_labels = not all(name.isdecimal() for name in names)
    entry_of: dict[int, str] = {}
    for entry in entries:
        if entry in known:
            label = known[entry]
        elif takes_labels and re.fullmatch(r"-?[0-9]{1,18}", entry):
            if not 0 <= (label := int(entry)) < len(names):
                raise C2PromptError(
                    f"scenario.class_order has {entry}, but the data's classes are numbered from 0 to "
                    f"{len(names) - 1}. Use those numbers, or the classes' names."
                )
        else:
            label = find_name(entry, names, "class in scenario.class_order:")
        if label in entry_of:
            raise C2PromptError(
                f"scenario.class_order has the class {names[label]} twice, as {entry_of[label]!r} and {entry!r}. "
                "List each class once."
            )
        entry_of[label] = entry
    return list(entry_of)


def plan(settings: Settings, catalogue: Catalogue, seed: int) -> Plan:
    if catalogue.sites is not None:
        drawn = task_classes(settings, catalogue, seed) if catalogue.phases is None else None
        return sites.shared_plan(catalogue, settings.rounds_per_phase, drawn)
    classes = task_classes(settings, catalogue, seed)
    task_of = np.full(len(catalogue.class_names), -1)
    for phase, labels in enumerate(classes):
        task_of[list(labels)] = phase

    train = capped(
        catalogue,
        random_for(seed, "image order").permutation(catalogue.rows(Split.TRAIN)),
        settings.max_train_per_class,
    )
    train = train[task_of[catalogue.labels[train]] >= 0]
    test, validation = (
        capped(catalogue, catalogue.rows(split), settings.max_test_per_class)
        for split in (Split.TEST, Split.VALIDATION)
    )
    owners = _owners(settings, catalogue.labels[train], task_of, seed) if len(train) else train

    def task(phase: int) -> Task:
        held, tested, validated = (task_of[catalogue.labels[rows]] == phase for rows in (train, test, validation))
        images = by_client(train[held], owners[held]), test[tested], validation[validated]
        return Task(classes[phase], phase, phase, *images, members=tuple(range(settings.clients)))

    tasks = tuple(map(task, range(len(classes))))
    return Plan(tasks, settings.clients, len(tasks), settings.rounds_per_phase, TASK_KNOWN)


def _owners(settings: Settings, labels: np.ndarray, task_of: np.ndarray, seed: int) -> np.ndarray:
    try:
        return partition.dirichlet(
            labels, settings.clients, settings.beta, seed=seed, min_images=settings.min_images, tasks=task_of[labels]
        )
    except C2PromptError as error:
        raise C2PromptError(re.sub(r"\b(\w+=)", r"scenario.\1", str(error))) from None
