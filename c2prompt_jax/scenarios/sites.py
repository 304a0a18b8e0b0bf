"""A real federation: the data says which site holds each image and in which phase, so no partition is drawn."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note, some
from c2prompt_jax.base.text import natural_key
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.scenarios.plan import Plan, Task, by_client, check_size, join, last_phases

_LABELLED = Split.TRAIN, Split.TEST, Split.VALIDATION


def site_names(catalogue: Catalogue, split: Split = Split.TRAIN) -> list[str]:
    """The sites that have images of a split, in the order in which they become clients."""
    assert catalogue.sites is not None
    return sorted(set(catalogue.sites[catalogue.rows(split)].tolist()), key=natural_key)


def plan(catalogue: Catalogue, rounds_per_phase: int) -> Plan:
    """One task for each site and phase with images. It lasts until that site's next task starts."""
    sites, tasks = _Sites(catalogue), []
    held: defaultdict[tuple[int, int], dict[Split, list[int]]] = defaultdict(lambda: defaultdict(list))
    for split in _LABELLED:
        for row in sites.rows(split):
            held[int(sites.phases[row]), int(sites.clients[row])][split].append(row)

    starts = sorted(held)
    for (phase, client), last_phase in zip(starts, last_phases(starts, len(sites.phase_names)), strict=True):
        train, test, validation = (np.array(held[phase, client][split], int) for split in _LABELLED)
        name = f"site {sites.names[client]}, phase {sites.phase_names[phase]}"
        if not (len(train) and len(test)):
            raise C2PromptError(
                f"The data gives {name} {len(train)} training and {len(test)} test images. "
                "Each site needs some of both in every phase in which it has rows."
            )
        classes = np.unique(catalogue.labels[np.concatenate([train, test, validation])])
        tasks.append(Task(tuple(classes.tolist()), phase, last_phase, {client: train}, test, validation, name))
    note("The data's sites and phases define the tasks. Of scenario.*, only rounds_per_phase applies.")
    return sites.plan(tasks, len(sites.phase_names), rounds_per_phase, task_known=True)


def shared_plan(catalogue: Catalogue, rounds_per_phase: int, drawn: Sequence[tuple[int, ...]] | None) -> Plan:
    """One task for each phase, which all sites train together. Data without phases follows the `drawn` classes."""
    sites, labels, tasks = _Sites(catalogue), catalogue.labels, []
    by_split = [sites.rows(split) for split in _LABELLED]
    for phase in range(len(drawn or sites.phase_names)):
        belongs = np.isin(labels, drawn[phase]) if drawn else sites.phases == phase
        train, test, validation = (rows[belongs[rows]] for rows in by_split)
        classes = drawn[phase] if drawn else tuple(np.unique(labels[join([train, test, validation])]).tolist())
        images = by_client(train, sites.clients[train]), test, validation
        tasks.append(Task(classes, phase, phase, *images, members=tuple(range(len(sites.names)))))
    note(
        "Each site trains on its own images, so the scenario's clients, beta and limits on images do not apply."
        if drawn
        else "The data's sites and phases define the tasks. Of scenario.*, only rounds_per_phase applies."
    )
    return sites.plan(tasks, len(tasks), rounds_per_phase, task_known=False)


class _Sites:
    """Sites that have no labelled training images are held out together, and their unlabelled ones stay with them."""

    def __init__(self, catalogue: Catalogue) -> None:
        assert catalogue.sites is not None
        self._catalogue, self._sites, self.names = catalogue, catalogue.sites, site_names(catalogue)
        distinct, positions = np.unique(catalogue.sites, return_inverse=True)
        numbers = {name: client for client, name in enumerate(self.names)}
        self.clients = np.array([numbers.get(name, -1) for name in distinct.tolist()])[positions]  # By row.
        stated = np.zeros(len(catalogue.labels), int) if catalogue.phases is None else catalogue.phases
        self.phase_names = np.unique(stated[self.clients >= 0])
        self.phases = np.searchsorted(self.phase_names, stated)  # By row.
        check_size(len(self.names), len(self.phase_names), "The data's sites and phases")

    def rows(self, split: Split) -> np.ndarray:
        """Of the sites that train."""
        rows = self._catalogue.rows(split)
        return rows[self.clients[rows] >= 0]

    def plan(self, tasks: list[Task], phases: int, rounds_per_phase: int, task_known: bool) -> Plan:
        catalogue = self._catalogue
        held_out = (rows := catalogue.rows(Split.TEST))[self.clients[rows] < 0]
        if visitors := some(np.unique(self._sites[held_out])):
            note(f"A site with no labelled training rows is held out, and scored without a task: {visitors}.")
        owners = self._sites[rows := catalogue.rows(Split.UNLABELLED)]
        if late := some(np.unique(owners[self.phases[rows] > 0])):
            raise C2PromptError(
                f"A site without labels takes part from the first phase on, but the data gives a later one for: {late}."
                " Give those rows the first phase, or bring them in a run that continues this one, with origin.workdir."
            )
        unlabelled = tuple(rows[owners == site] for site in site_names(catalogue, Split.UNLABELLED))
        counts = len(self.names), phases, rounds_per_phase
        return Plan(tuple(tasks), *counts, task_known, held_out, visitors or None, unlabelled)
