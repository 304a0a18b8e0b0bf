"""Testing at the sites. Each counts its right answers by class, and the server works out every score from those."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from c2prompt_jax.backends.sites.declared_data import Assignment, DeclaredData
from c2prompt_jax.inference.scores import Evaluation, Predictions, Score, percent, second_guess, split_scores
from c2prompt_jax.methods.requests import Evaluate
from c2prompt_jax.scenarios.plan import join, no_rows
from c2prompt_jax.scenarios.timeline import Timeline

SPLITS = "test", "validation"
_WRONG = -1


class Hits(NamedTuple):
    by_task: np.ndarray  # [the site's tasks, split, the server's model or its own, first or second guess, Y]
    held_out: np.ndarray  # [C]

    @classmethod
    def blank(cls, tasks: list[int], timeline: Timeline) -> "Hits":
        by_task = np.zeros((len(tasks), len(SPLITS), 2, 2, timeline.head_size), np.int32)
        return cls(by_task, np.zeros(len(timeline.class_names), np.int32))


def tasks_of(assignments: Iterable[Assignment]) -> list[int]:
    return sorted({task for each in assignments for task in each.tasks if task >= 0})


def count_hits(guesses: Iterable[Predictions], labels: np.ndarray, tasks: list[int], timeline: Timeline) -> Hits:
    hits = Hits.blank(tasks, timeline)

    def by_class(rows: np.ndarray, given: np.ndarray) -> np.ndarray:
        return np.bincount(given[given == labels[rows]], minlength=len(timeline.class_names))

    for each in guesses:
        if each.task is None:
            hits.held_out[:] = by_class(each.rows, each.classes)
            continue
        classes = timeline.tasks[each.task].classes
        table = hits.by_task[tasks.index(each.task), SPLITS.index(each.split), int(each.client is not None)]
        answers = [given for given in (each.classes, each.task_free, each.within_task) if given is not None]
        table[: len(answers), : len(classes)] = [by_class(each.rows, given)[classes] for given in answers]
    return hits


class Scorer:
    """Marks as many of a site's rows right as it counted, so that the scores are those of a simulation."""

    def __init__(self, request: Evaluate, data: DeclaredData, hits: dict[int, Hits], tests: bool) -> None:
        """`hits` are by site, of those that answered."""
        self._request, self._data, self._hits, self._tests = request, data, hits, tests
        self._tasks = {site: tasks_of(data.assignments[data.site_names[site]]) for site in hits}
        self._second = second_guess(data.plan, request.task_free)

    def evaluation(self) -> Evaluation:
        plan, labels, phase = self._data.plan, self._data.catalogue.labels, self._request.now.phase
        scores = dict[str, Score]()
        for split in SPLITS if any(len(task.validation) for task in plan.tasks) else SPLITS[:1]:
            guesses = [
                self._predictions(split, index, model.client)
                for index, task in enumerate(plan.tasks)
                for model in self._request.models
                if task.first_phase <= phase and model.answers_for(index, plan.task_known)
            ]
            scores |= split_scores(guesses, list(self._personal(split)), plan, labels, phase)
        if self._tests and len(plan.held_out):
            scores["held_out"] = {"name": plan.held_out_name, "accuracy": self._held_out_accuracy()}
        return Evaluation(scores, [])

    def _personal(self, split: str) -> Iterator[Predictions]:
        for task, client, _, first_phase, _ in self._data.plan.labelled_holdings:
            if self._request.personal is not None and first_phase <= self._request.now.phase:
                yield self._predictions(split, task, client)

    def _predictions(self, split: str, task: int, client: int | None) -> Predictions:
        """A client's own model is tested at its own site alone."""
        everyones = getattr(self._data.plan.tasks[task], split) if self._tests or split != "test" else no_rows()
        classes, owners = list(self._data.plan.tasks[task].classes), self._data.site_of_row[everyones]
        rows, *answers = (list[np.ndarray]() for _ in range(3))
        for site in np.unique(owners).tolist():
            if site in self._hits and client in (None, site):
                rows.append(everyones[owners == site])
                table = self._hits[site].by_task[self._tasks[site].index(task), SPLITS.index(split)]
                for given, counts in zip(answers, table[int(client is not None)], strict=True):
                    by_class = np.zeros(len(self._data.catalogue.class_names), int)
                    by_class[classes] = counts[: len(classes)]
                    given.append(self._answers(rows[-1], by_class))
        found = Predictions(split, task, client, join(rows), join(answers[0]), None)
        return found._replace(**{self._second: join(answers[1])}) if self._second else found  # type: ignore[arg-type]

    def _held_out_accuracy(self) -> float | None:
        if any(model.client is not None for model in self._request.models):
            return None
        rows, labels = self._data.plan.held_out, self._data.catalogue.labels
        by_site = {site: rows[self._data.site_of_row[rows] == site] for site in self._hits}
        right = [self._answers(own, self._hits[site].held_out) == labels[own] for site, own in by_site.items()]
        return percent(join(right))

    def _answers(self, rows: np.ndarray, hits_by_class: np.ndarray) -> np.ndarray:
        """Right for the first images of each class."""
        labels = self._data.catalogue.labels[rows]
        order = np.argsort(labels, kind="stable")
        ranks = np.empty(len(rows), int)
        ranks[order] = np.arange(len(rows)) - np.searchsorted(labels[order], labels[order])
        return np.where(ranks < hits_by_class[labels], labels, _WRONG)
