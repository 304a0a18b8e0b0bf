"""The plan of a run. Images are rows of the dataset's catalogue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from c2prompt_jax.catalogue import Catalogue
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.messages import note, some


def no_rows() -> np.ndarray:
    return np.zeros(0, int)


@dataclass(frozen=True)
class Task:
    classes: tuple[int, ...]  # Real classes, in the order of the task's head.
    first_phase: int
    last_phase: int
    train: Mapping[int, np.ndarray]  # By client.
    test: np.ndarray
    validation: np.ndarray = field(default_factory=no_rows)
    name: str | None = None

    @property
    def all_train(self) -> np.ndarray:
        return join(list(self.train.values()))

    def head_rows(self, labels: np.ndarray) -> np.ndarray:
        """The position of each real class among the task's."""
        order = np.argsort(self.classes)
        return order[np.searchsorted(self.classes, labels, sorter=order)]


class Holding(NamedTuple):
    """One client's part of one task."""

    task: int
    client: int
    rows: np.ndarray


@dataclass(frozen=True)
class Plan:
    tasks: tuple[Task, ...]  # In order of starting.
    clients: int
    phases: int
    rounds_per_phase: int

    @property
    def rounds(self) -> int:
        return self.phases * self.rounds_per_phase

    @property
    def tested(self) -> list[np.ndarray]:
        """Every set of images that is scored."""
        return [rows for task in self.tasks for rows in (task.test, task.validation)]

    @cached_property
    def holdings(self) -> tuple[Holding, ...]:
        return tuple(
            Holding(index, client, rows)
            for index, task in enumerate(self.tasks)
            for client, rows in sorted(task.train.items())
            if len(rows)
        )

    def holdings_in(self, phase: int) -> dict[int, int]:
        """The index of each working client's holding."""
        return {
            holding.client: index
            for index, holding in enumerate(self.holdings)
            if self.tasks[holding.task].first_phase <= phase <= self.tasks[holding.task].last_phase
        }


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([no_rows(), *parts])


def last_phases(starts: Sequence[tuple[int, int]], phases: int) -> list[int]:
    """Given each task's (first phase, client) in order, the phase before that client starts another."""
    next_start: dict[int, int] = {}
    ends = []
    for phase, client in reversed(starts):
        ends.append(next_start.get(client, phases) - 1)
        next_start[client] = phase
    return ends[::-1]


def check_plan(plan: Plan, catalogue: Catalogue) -> None:
    """Refuses a task without images, and reports the classes that a task cannot learn."""
    untrained = []
    for index, task in enumerate(plan.tasks):
        title = f"task {index}" + (f" ({task.name})" if task.name else "")
        names = some(catalogue.class_names[label] for label in task.classes)
        if not len(task.all_train):
            raise C2PromptError(
                f"No training image is left for {title}, with classes {names}. "
                "Raise scenario.share, use fewer clients or phases, or add images."
            )
        if not len(task.test):
            raise C2PromptError(f"There is no test image for {title}, with classes {names}. Add some to the data.")
        missing = np.setdiff1d(task.classes, catalogue.labels[task.all_train])
        untrained += [f"{catalogue.class_names[label]} in {title}" for label in missing]
    if untrained:
        note(f"No training image for {some(untrained, 20)}. Such a class is masked: its test images count as errors.")
