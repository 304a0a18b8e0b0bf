"""A plan without its images: enough to say who works on what in any round, and small enough to store."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax.data.catalogue import Catalogue
from c2prompt_jax.scenarios.plan import Plan, Task
from c2prompt_jax.scenarios.repeats import NO_REPEATS, Repeats
from c2prompt_jax.scenarios.rounds import Round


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
    spans: list[list[int]] | None = None  # Each client's first and last phase, if they may differ from the task's.
    unlabelled_images: list[int] | None = None  # Each client's, if any has no labels. Its `train_counts` are zero.

    @classmethod
    def of(cls, task: Task, catalogue: Catalogue) -> "TaskOutline":
        held = {
            client: task.head_rows(catalogue.labels[rows], client)
            for client, rows in sorted(task.train.items())
            if len(rows)
        }
        return cls(
            name=task.name,
            classes=list(task.classes),
            class_names=[catalogue.class_names[label] for label in task.classes],
            first_phase=task.first_phase,
            last_phase=task.last_phase,
            clients=list(held),
            train_counts=[
                (np.bincount(labels, minlength=len(task.classes)) * (client not in task.unlabelled)).tolist()
                for client, labels in held.items()
            ],
            test_images=len(task.test),
            validation_images=len(task.validation),
            spans=[list(task.spans[client]) for client in held] if task.spans else None,
            unlabelled_images=[len(held[client]) * (client in task.unlabelled) for client in held]
            if task.unlabelled
            else None,
        )

    def public(self, task: Task) -> "TaskOutline":
        """Without its counts: each client of `task`, with images or without, seems to have one of every class."""
        clients = sorted(task.train)
        spans = [list(task.spans[client]) for client in clients] if task.spans else None
        return replace(self, clients=clients, train_counts=[[1] * len(self.classes) for _ in clients], spans=spans)

    @property
    def client_spans(self) -> list[list[int]]:
        return self.spans or [[self.first_phase, self.last_phase]] * len(self.clients)


class _Holdings(NamedTuple):
    tasks: np.ndarray
    clients: np.ndarray
    first_phases: np.ndarray
    last_phases: np.ndarray
    counts: np.ndarray  # [H, Y]

    def running(self, phase: int) -> np.ndarray:
        return np.flatnonzero((self.first_phases <= phase) & (phase <= self.last_phases))


@dataclass(frozen=True)
class Timeline:
    class_names: list[str]
    tasks: list[TaskOutline]
    clients: int
    phases: int
    rounds_per_phase: int
    head_size: int
    task_known: bool = True
    repeats: Repeats = field(default=NO_REPEATS, compare=False)  # Not stored: only training needs it, and has the plan.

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
            plan.task_known,
            Repeats.of(plan),
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Timeline":
        return cls(**{**stored, "tasks": [TaskOutline(**task) for task in stored["tasks"]]})

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "repeats"}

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
        return self._trained_rows(self.phases)

    @cached_property
    def running(self) -> np.ndarray:
        """Whether some client trains a task in a phase, [J, T]."""
        held = [self._holdings.tasks[self._holdings.running(phase)] for phase in range(self.phases)]
        return np.array([np.isin(np.arange(len(self.tasks)), tasks) for tasks in held])

    @cached_property
    def _holdings(self) -> _Holdings:
        columns = [
            (index, client, *span)
            for index, task in enumerate(self.tasks)
            for client, span in zip(task.clients, task.client_spans, strict=True)
        ]
        tasks, clients, first, last = np.array(columns, np.int32).reshape(-1, 4).T
        return _Holdings(
            tasks, clients, first, last, self._padded([row for task in self.tasks for row in task.train_counts])
        )

    @cached_property
    def _unlabelled_images(self) -> np.ndarray:
        """Of each holding."""
        return np.array(
            [count for task in self.tasks for count in task.unlabelled_images or [0] * len(task.clients)], int
        )

    def seen_classes(self, phase: int) -> np.ndarray:
        """The real classes that have had a training image by the end of a phase, boolean [C]."""
        return np.isin(np.arange(len(self.class_names)), self.task_classes[self._trained_rows(phase)])

    def of_client(self, client: int) -> "Timeline":
        """The same tasks, with only this client's images."""

        def own_part(task: TaskOutline) -> TaskOutline:
            own = [index for index, holder in enumerate(task.clients) if holder == client]
            counts, spans = ([column[index] for index in own] for column in (task.train_counts, task.client_spans))
            return replace(task, clients=[0] * len(own), train_counts=counts, spans=spans, unlabelled_images=None)

        return replace(self, tasks=[own_part(task) for task in self.tasks], clients=1, repeats=NO_REPEATS)

    def pooled(self) -> "Timeline":
        """One client, whose task in each phase is all images that any client has then.

        Its tasks share their heads' rows, so that a class that goes on into another phase does not start again.
        """
        tasks = []
        for phase in np.flatnonzero(self.running.any(1)).tolist():
            running = self._holdings.running(phase)
            held, counts = self._holdings.tasks[running], np.zeros(len(self.class_names), int)
            np.add.at(counts, self.task_classes[held], self._holdings.counts[running])
            classes = sorted({label for task in held for label in self.tasks[task].classes})
            names = [self.class_names[label] for label in classes]
            tasks.append(TaskOutline(None, classes, names, phase, phase, [0], [counts[classes].tolist()], 0, 0))
        return replace(
            self, tasks=tasks, clients=1, head_size=max(len(task.classes) for task in tasks), task_known=False
        )

    @property
    def holding_tasks(self) -> np.ndarray:
        return self._holdings.tasks

    def round(self, number: int) -> Round:
        phase, in_phase = divmod(number, self.rounds_per_phase)
        (tasks, clients, first, last, counts), running = self._holdings, self._holdings.running(phase)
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
            unlabelled_images=self._unlabelled_images[held] * active,
        )

    def _trained_rows(self, phase: int) -> np.ndarray:
        started, trained = self._holdings.first_phases <= phase, np.zeros(self.task_classes.shape, bool)
        np.logical_or.at(trained, self._holdings.tasks[started], self._holdings.counts[started] > 0)
        return trained

    def _padded(self, rows: list[list[int]]) -> np.ndarray:
        return np.array([row + [0] * (self.head_size - len(row)) for row in rows], np.int32)
