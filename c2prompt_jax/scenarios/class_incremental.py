"""All clients learn the same tasks of disjoint classes, one after another, from unevenly divided images."""

import re
from dataclasses import dataclass

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import ClientCount, Count, Index, PhaseCount, Positive, RoundCount
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.equations import partition
from c2prompt_jax.scenarios.plan import Plan, Task, by_client, capped, check_size

TASK_KNOWN = False
_USUAL_PHASES = 10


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


def check(settings: Settings, class_count: int) -> None:
    size, available = settings.classes_per_task or 2, max(0, class_count - settings.first_class)
    if size < 2:
        raise C2PromptError("scenario.classes_per_task must be at least 2, since a task trains on its own logits.")
    phases = _phases(settings, class_count)
    check_size(settings.clients, phases)
    if phases * size > available:
        after = f" from scenario.first_class={settings.first_class} on" if settings.first_class else ""
        raise C2PromptError(
            f"{phases} tasks of {size} classes need {phases * size}, but the data has {available} "
            f"classes{after}. Lower scenario.phases or scenario.classes_per_task."
        )


def _phases(settings: Settings, class_count: int) -> int:
    """Unless they are given, as many as the classes fill. Tasks of no given size number at most ten."""
    fitting = max(1, (class_count - settings.first_class) // (settings.classes_per_task or 2))
    return settings.phases or (fitting if settings.classes_per_task else min(fitting, _USUAL_PHASES))


def plan(settings: Settings, catalogue: Catalogue, seed: int) -> Plan:
    if catalogue.sites is not None:
        raise C2PromptError(
            "The table's client and phase columns define tasks of their own, and class_incremental draws others. "
            "Remove those columns, or use the overlapping scenario, which follows them."
        )
    check(settings, len(catalogue.class_names))
    phases = _phases(settings, len(catalogue.class_names))
    classes = np.arange(settings.first_class, len(catalogue.class_names))
    classes = classes[: settings.classes_per_task and settings.classes_per_task * phases]
    task_of = np.full(len(catalogue.class_names), -1)
    task_of[classes] = partition.consecutive(classes, phases)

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
        own_classes = tuple(np.flatnonzero(task_of == phase).tolist())
        return Task(
            own_classes, phase, phase, by_client(train[held], owners[held]), test[tested], validation[validated]
        )

    tasks = tuple(map(task, range(phases)))
    return Plan(tasks, settings.clients, phases, settings.rounds_per_phase, TASK_KNOWN)


def _owners(settings: Settings, labels: np.ndarray, task_of: np.ndarray, seed: int) -> np.ndarray:
    try:
        return partition.dirichlet(
            labels, settings.clients, settings.beta, seed=seed, min_images=settings.min_images, tasks=task_of[labels]
        )
    except C2PromptError as error:
        raise C2PromptError(re.sub(r"\b(\w+=)", r"scenario.\1", str(error))) from None
