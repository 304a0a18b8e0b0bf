"""The plan of a run: its tasks, and each client's images of each. An image is a row of the dataset's catalogue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note, some
from c2prompt_jax.base.schema import MOST_CLIENT_PHASES, MOST_CLIENTS, MOST_PHASES
from c2prompt_jax.data.catalogue import Catalogue


def no_rows() -> np.ndarray:
    return np.zeros(0, int)


@dataclass(frozen=True)
class Task:
    classes: tuple[int, ...]  # The dataset's labels, in the order of the head's rows.
    first_phase: int
    last_phase: int
    train: Mapping[int, np.ndarray]  # By client.
    test: np.ndarray
    validation: np.ndarray = field(default_factory=no_rows)
    name: str | None = None
    carried: int = 0  # The last `carried` of a client's images are ones that it also had in the previous phase.
    spans: Mapping[int, tuple[int, int]] | None = None  # Each client's first and last phase, if not the task's.
    flipped: frozenset[int] = frozenset()  # Clients that have the task's classes in reverse order.
    unlabelled: frozenset[int] = frozenset()  # Clients of `train` whose labels are never read.
    members: tuple[int, ...] = ()  # The clients that share it, including any that drew no image, if there are several.
    stamped: np.ndarray = field(default_factory=no_rows)  # Test images with a backdoor's trigger, and its label.

    @property
    def all_train(self) -> np.ndarray:
        return join(list(self.train.values()))

    def head_rows(self, labels: np.ndarray, client: int) -> np.ndarray:
        """Each dataset label's row of the head. A flipped client's are reversed, and an unlabelled client's are 0."""
        if client in self.unlabelled:
            return np.zeros_like(labels)
        order = np.argsort(self.classes)
        rows = order[np.searchsorted(self.classes, labels, sorter=order)]
        return len(self.classes) - 1 - rows if client in self.flipped else rows


class Holding(NamedTuple):
    """The training images that one client has of one task, and the phases in which it has them."""

    task: int
    client: int
    rows: np.ndarray
    first_phase: int
    last_phase: int


@dataclass(frozen=True)
class Plan:
    tasks: tuple[Task, ...]  # In order of starting.
    clients: int
    phases: int
    rounds_per_phase: int
    task_known: bool = True
    held_out: np.ndarray = field(default_factory=no_rows)  # Tested after every phase, and part of no task.
    held_out_name: str | None = None
    unlabelled: tuple[
        np.ndarray, ...
    ] = ()  # The images of further clients, until `with_unlabelled_clients` adds those.

    @property
    def rounds(self) -> int:
        return self.phases * self.rounds_per_phase

    @property
    def tested(self) -> list[np.ndarray]:
        """Every set of images that is scored."""
        of_tasks = [rows for task in self.tasks for rows in (task.test, task.validation)]
        return [*of_tasks, *filter(len, [self.held_out, *(task.stamped for task in self.tasks)])]

    @cached_property
    def labelled_holdings(self) -> tuple[Holding, ...]:
        return tuple(each for each in self.holdings if each.client not in self.tasks[each.task].unlabelled)

    @property
    def unlabelled_holdings(self) -> list[tuple[int, np.ndarray]]:
        """Each such client, and its images."""
        return [(client, task.train[client]) for task in self.tasks for client in sorted(task.unlabelled)]

    def public(self, class_count: int | None = None) -> "Plan":
        """For a private run: a client that drew no image stays in its task.

        With `class_count`, every task gets all classes, since its own were read off its images.
        """
        tasks = [replace(task, train={**dict.fromkeys(task.members, no_rows()), **task.train}) for task in self.tasks]
        if class_count:
            tasks = [replace(task, classes=tuple(range(class_count))) for task in tasks]
        return replace(self, tasks=tuple(tasks))

    def with_unlabelled_clients(self) -> "Plan":
        """They follow the other clients, and take part in every phase. Each is counted among the first task's."""
        first, added = self.tasks[0], dict(enumerate(self.unlabelled, self.clients))
        spans = dict(first.spans or dict.fromkeys(first.train, (first.first_phase, first.last_phase)))
        spans |= dict.fromkeys(added, (0, self.phases - 1))
        first = replace(first, train={**first.train, **added}, spans=spans, unlabelled=frozenset(added))
        return replace(self, tasks=(first, *self.tasks[1:]), clients=self.clients + len(added), unlabelled=())

    @cached_property
    def holdings(self) -> tuple[Holding, ...]:
        return tuple(
            Holding(index, client, rows, *(task.spans[client] if task.spans else (task.first_phase, task.last_phase)))
            for index, task in enumerate(self.tasks)
            for client, rows in sorted(task.train.items())
            if len(rows)
        )

    def followed_by(self, sequel: "Plan", first_row: int, labels: np.ndarray) -> "Plan":
        """Appends a plan whose images start at `first_row` of a joint catalogue, and whose classes become `labels`."""
        later = [
            replace(
                task,
                classes=tuple(labels[list(task.classes)].tolist()),
                first_phase=task.first_phase + self.phases,
                last_phase=task.last_phase + self.phases,
                train={client: rows + first_row for client, rows in task.train.items()},
                test=task.test + first_row,
                validation=task.validation + first_row,
                stamped=task.stamped + first_row,
                spans=task.spans
                and {client: (first + self.phases, last + self.phases) for client, (first, last) in task.spans.items()},
            )
            for task in sequel.tasks
        ]
        clients, phases = max(self.clients, sequel.clients), self.phases + sequel.phases
        return replace(
            self,
            tasks=(*self.tasks, *later),
            clients=clients,
            phases=phases,
            held_out=sequel.held_out + first_row,
            held_out_name=sequel.held_out_name,
        )

    def holdings_in(self, phase: int) -> dict[int, int]:
        """For each client that trains in `phase`, the index of its entry in `holdings`."""
        first, last = self._holding_spans
        return {
            self.holdings[index].client: index for index in np.flatnonzero((first <= phase) & (phase <= last)).tolist()
        }

    @cached_property
    def _holding_spans(self) -> np.ndarray:
        return np.array([(holding.first_phase, holding.last_phase) for holding in self.holdings]).reshape(-1, 2).T


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([no_rows(), *parts])


def capped(catalogue: Catalogue, rows: np.ndarray, most: int | None) -> np.ndarray:
    """At most the first `most` rows of each class, grouped by class. None keeps all rows."""
    return join([of_class[:most] for of_class in catalogue.by_class(rows)])


def by_client(rows: np.ndarray, owners: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(owners, kind="stable")
    clients, firsts = np.unique(owners[order], return_index=True)
    return dict(zip(clients.tolist(), np.split(rows[order], firsts[1:]), strict=False))


def last_phases(starts: Sequence[tuple[int, int]], phases: int) -> list[int]:
    """Each task's last phase: the one before its client starts the next task, or else the run's last.

    `starts` has each task's (first phase, client), in order of starting.
    """
    next_start: dict[int, int] = {}
    ends = []
    for phase, client in reversed(starts):
        ends.append(next_start.get(client, phases) - 1)
        next_start[client] = phase
    return ends[::-1]


def check_size(clients: int, phases: int, source: str = "scenario.clients and scenario.phases") -> None:
    if clients > MOST_CLIENTS or phases > MOST_PHASES or clients * phases > MOST_CLIENT_PHASES:
        raise C2PromptError(
            f"{source} give {clients:,} clients and {phases:,} phases. The limits are {MOST_CLIENTS:,} clients, "
            f"{MOST_PHASES:,} phases, and {MOST_CLIENT_PHASES:,} for their product."
        )


def check_plan(plan: Plan, catalogue: Catalogue) -> None:
    """Refuses a task without images, and reports the classes that a task cannot learn."""
    untrained = []
    for index, task in enumerate(plan.tasks):
        title = f"task {index}" + (f" ({task.name})" if task.name else "")
        names = some(catalogue.class_names[label] for label in task.classes)
        if not len(task.all_train):
            raise C2PromptError(
                f"No training image is left for {title}, with classes {names}. "
                "Add images, use fewer clients or phases, or raise any scenario.share."
            )
        if not len(task.test):
            raise C2PromptError(f"There is no test image for {title}, with classes {names}. Add some to the data.")
        missing = np.setdiff1d(task.classes, catalogue.labels[task.all_train])
        untrained += [f"{catalogue.class_names[label]} in {title}" for label in missing]
    if not plan.task_known:  # A class that one task lacks is learned from the others.
        learned = catalogue.labels[join([task.all_train for task in plan.tasks])]
        planned = [label for task in plan.tasks for label in task.classes]
        untrained = [catalogue.class_names[label] for label in np.setdiff1d(planned, learned)]
    if untrained:
        note(f"No training image for {some(untrained, 20)}. Such a class is masked: its test images count as errors.")
