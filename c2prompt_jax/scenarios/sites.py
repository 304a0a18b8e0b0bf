"""A real federation: the data says which site holds each image and in which phase, so nothing is drawn."""

from collections import defaultdict

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note, some
from c2prompt_jax.base.text import natural_key
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.scenarios.plan import Plan, Task, check_size, last_phases


def plan(catalogue: Catalogue, rounds_per_phase: int) -> Plan:
    """One task for each site and phase with images. It lasts until that site's next task starts.

    Sites that have no labelled training images are held out together, and their unlabelled ones stay with them.
    """
    assert catalogue.sites is not None
    site_names = sorted(set(catalogue.sites[catalogue.rows(Split.TRAIN)].tolist()), key=natural_key)
    clients, trains = {site: client for client, site in enumerate(site_names)}, np.isin(catalogue.sites, site_names)
    stated = np.zeros(len(catalogue.labels), int) if catalogue.phases is None else catalogue.phases
    phase_names = np.unique(stated[trains])
    phases = np.searchsorted(phase_names, stated)
    check_size(len(site_names), len(phase_names), "The table's client and phase columns")

    held: defaultdict[tuple[int, int], dict[Split, list[int]]] = defaultdict(lambda: defaultdict(list))
    for split in (Split.TRAIN, Split.TEST, Split.VALIDATION):
        for row in (rows := catalogue.rows(split))[trains[rows]]:
            held[int(phases[row]), clients[catalogue.sites[row]]][split].append(row)

    starts, tasks = sorted(held), []
    for (phase, client), last_phase in zip(starts, last_phases(starts, len(phase_names)), strict=True):
        train, test, validation = (np.array(held[phase, client][split], int) for split in list(Split)[:3])
        name = f"site {site_names[client]}, phase {phase_names[phase]}"
        if not (len(train) and len(test)):
            raise C2PromptError(
                f"The table gives {name} {len(train)} training and {len(test)} test images. "
                "Each site needs some of both in every phase in which it has rows."
            )
        classes = np.unique(catalogue.labels[np.concatenate([train, test, validation])])
        tasks.append(Task(tuple(classes.tolist()), phase, last_phase, {client: train}, test, validation, name))
    note("The table's client and phase columns define the tasks. Of scenario.*, only rounds_per_phase applies.")
    held_out = (rows := catalogue.rows(Split.TEST))[~trains[rows]]
    if visitors := some(np.unique(catalogue.sites[held_out])):
        note(f"A site with no labelled training rows is held out, and scored without a task: {visitors}.")
    sites = catalogue.sites[rows := catalogue.rows(Split.UNLABELLED)]
    if late := some(np.unique(sites[phases[rows] > 0])):
        raise C2PromptError(
            f"A site without labels takes part from the first phase on, but the table gives a later one for: {late}. "
            "Give those rows the first phase, or bring them in a run that continues this one, with origin.workdir."
        )
    unlabelled = tuple(rows[sites == site] for site in sorted(set(sites.tolist()), key=natural_key))
    counts = len(site_names), len(phase_names), rounds_per_phase
    return Plan(tuple(tasks), *counts, True, held_out, visitors or None, unlabelled)
