"""A plan without its images: enough to say who works on what in any round, and small enough to store."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from c2prompt_jax.backbone.vit import Architecture
from c2prompt_jax.catalogue import Catalogue
from c2prompt_jax.methods.interface import Federation, Round
from c2prompt_jax.scenarios.plan import Plan, Task
from c2prompt_jax.settings import Settings


@dataclass(frozen=True)
class TaskOutline:
    name: str | None
    classes: list[int]
    class_names: list[str]
    first_phase: int
    last_phase: int
    clients: list[int]
    train_counts: list[list[int]]  # [client of this task, class of this task]
    test_images: int
    validation_images: int

    @classmethod
    def of(cls, task: Task, catalogue: Catalogue) -> "TaskOutline":
        held = {
            client: task.head_rows(catalogue.labels[rows]) for client, rows in sorted(task.train.items()) if len(rows)
        }
        return cls(
            name=task.name,
            classes=list(task.classes),
            class_names=[catalogue.class_names[label] for label in task.classes],
            first_phase=task.first_phase,
            last_phase=task.last_phase,
            clients=list(held),
            train_counts=[np.bincount(labels, minlength=len(task.classes)).tolist() for labels in held.values()],
            test_images=len(task.test),
            validation_images=len(task.validation),
        )


@dataclass(frozen=True)
class Timeline:
    class_names: list[str]
    tasks: list[TaskOutline]
    clients: int
    phases: int
    rounds_per_phase: int
    head_size: int

    @classmethod
    def of(cls, plan: Plan, catalogue: Catalogue) -> "Timeline":
        tasks = [TaskOutline.of(task, catalogue) for task in plan.tasks]
        head_size = max(len(task.classes) for task in tasks)
        return cls(
            list(catalogue.class_names),
            tasks,
            plan.clients,
            plan.phases,
            plan.rounds_per_phase,
            head_size,
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Timeline":
        return cls(**{**stored, "tasks": [TaskOutline(**task) for task in stored["tasks"]]})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def rounds(self) -> int:
        return self.phases * self.rounds_per_phase

    @cached_property
    def first_phases(self) -> np.ndarray:
        return np.array([task.first_phase for task in self.tasks])

    @cached_property
    def last_phases(self) -> np.ndarray:
        return np.array([task.last_phase for task in self.tasks])

    @cached_property
    def task_classes(self) -> np.ndarray:
        return self._padded([task.classes for task in self.tasks])

    @cached_property
    def class_mask(self) -> np.ndarray:
        return self._padded([np.sum(task.train_counts, axis=0).tolist() for task in self.tasks]) > 0

    @cached_property
    def _holdings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each holding's task, client and class counts."""
        pairs = np.array(
            [(index, client) for index, task in enumerate(self.tasks) for client in task.clients], np.int32
        )
        return pairs[:, 0], pairs[:, 1], self._padded([counts for task in self.tasks for counts in task.train_counts])

    def seen_classes(self, phase: int) -> np.ndarray:
        """The real classes that some started task trains on, boolean [C]."""
        started = self.class_mask & (self.first_phases <= phase)[:, None]
        return np.isin(np.arange(len(self.class_names)), self.task_classes[started])

    def federation(self, settings: Settings, backbone: Architecture) -> Federation:
        return Federation(
            seed=settings.seed,
            train=settings.train,
            width=backbone.width,
            depth=backbone.depth,
            clients=self.clients,
            phases=self.phases,
            class_count=len(self.class_names),
            task_classes=self.task_classes,
            class_mask=self.class_mask,
            holding_tasks=self._holdings[0],
        )

    def round(self, number: int) -> Round:
        phase, in_phase = divmod(number, self.rounds_per_phase)
        tasks, clients, counts = self._holdings
        first, last = self.first_phases[tasks], self.last_phases[tasks]
        running = np.flatnonzero((first <= phase) & (phase <= last))
        held = np.full(self.clients, -1, np.int32)
        held[clients[running]] = running
        active = held >= 0
        return Round(
            number=number,
            phase=phase,
            in_phase=in_phase,
            active=active,
            joining=active & (first[held] == phase),
            leaving=active & (last[held] == phase),
            task_ids=np.where(active, tasks[held], -1).astype(np.int32),
            holding_ids=held,
            class_counts=counts[held] * active[:, None],
            started=first <= phase,
            new=first == phase,
            ended=last <= phase,
            started_tasks=self.first_phases <= phase,
        )

    def _padded(self, rows: list[list[int]]) -> np.ndarray:
        return np.array([row + [0] * (self.head_size - len(row)) for row in rows], np.int32)
