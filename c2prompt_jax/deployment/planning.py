"""Plans a run from what the sites have declared, as a simulation plans it from a table with their columns."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from c2prompt_jax.backends.sites.declared_data import DeclaredData, rows_of
from c2prompt_jax.backends.sites.directory import Declaration
from c2prompt_jax.backends.sites.roster import MOST_IMAGES, Collection, Roster
from c2prompt_jax.backends.sites.versions import random_number
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.text import natural_key
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.data.joined import join_catalogues
from c2prompt_jax.data.own.labels import classes_of
from c2prompt_jax.runner.preparation import forms_of, plan_tasks, with_unlabelled
from c2prompt_jax.scenarios.plan import Plan, join
from c2prompt_jax.scenarios.sites import site_names


def roster_of(declarations: list[Declaration], earlier: Roster | None, is_secure: bool) -> Roster:
    """A continuation trains on the collections that the `earlier` run did not have."""
    declarations = sorted(declarations, key=lambda each: natural_key(each.site))
    declared = {(each.site, each.fingerprint): each for site in declarations for each in site.collections}
    known = {(each.site, each.fingerprint) for each in earlier.collections} if earlier else set()
    hardware = {each.site: each.hardware for each in declarations}
    if changed := sorted({site for site, _ in known - declared.keys() if site in hardware}):
        raise C2PromptError(
            f"The images that {some(changed)} had in the earlier run have changed, and its tasks are still tested. "
            "Restore them, and put new images in a folder of their own, such as phase-1 beside phase-0."
        )
    if not (new := tuple(each for key, each in declared.items() if key not in known)):
        raise C2PromptError("No site has images that the earlier run lacked. Add a folder such as phase-1, or a site.")
    roster = Roster(random_number(), (*earlier.stages, new) if earlier else (new,), hardware, is_secure)
    if (images := sum(each.images for each in roster.collections)) > MOST_IMAGES:
        raise C2PromptError(f"The sites have {images:,} images, and the limit is {MOST_IMAGES:,}.")
    return replace(roster, hardware=earlier.hardware | hardware) if earlier else roster


def declared_data(roster: Roster, stages: list[Settings]) -> DeclaredData:
    """`stages` has the settings of each of the roster's."""
    clients, labels_of = list[str](), list[np.ndarray]()
    for index, (collections, settings) in enumerate(zip(roster.stages, stages, strict=True)):
        own, labels = _catalogue(collections, settings)
        if len(own.class_names) < (1 if index else 2) or not len(own.rows(Split.TRAIN)):
            raise C2PromptError("Between them, the sites need labelled training images, and at least 2 classes.")
        sequel = _numbered(with_unlabelled(plan_tasks(settings, own), settings), own, clients)
        if not index:
            catalogue, plan, labels_of = own, sequel, labels
            continue
        first_row, earlier = len(catalogue.labels), plan
        catalogue, relabelled = join_catalogues(catalogue, own)
        plan, labels_of = (
            plan.followed_by(sequel, first_row, relabelled),
            labels_of + [relabelled[each] for each in labels],
        )
        held_out_name = some(filter(None, (earlier.held_out_name, plan.held_out_name))) or None
        plan = replace(plan, held_out=join([earlier.held_out, plan.held_out]), held_out_name=held_out_name)
        if settings.privacy.is_on:  # An old image may have come back under a new class, so every class is charged.
            every_class = tuple(range(len(catalogue.class_names)))
            later = (replace(task, classes=every_class) for task in plan.tasks[len(earlier.tasks) :])
            plan = replace(plan, tasks=(*earlier.tasks, *later))

    collections, is_private = tuple(roster.collections), stages[-1].privacy.is_on
    fingerprint = hashlib.sha256(repr([(each.site, each.fingerprint) for each in collections]).encode()).hexdigest()
    images = int((catalogue.splits == Split.TEST).sum()) if is_private else len(catalogue.labels)
    no_store: Any = None
    return DeclaredData(
        *(catalogue, plan, no_store, *forms_of(stages[-1]), {"fingerprint": fingerprint, "images": images}, is_private),
        roster=roster,
        site_names=list(dict.fromkeys([*clients, *(each.site for each in collections)])),
        labels_of=labels_of,
    )


def _catalogue(collections: Sequence[Collection], settings: Settings) -> tuple[Catalogue, list[np.ndarray]]:
    """Also the label of each collection's classes. A site that names no phase starts in the first."""
    declared = [name for each in collections for name in each.class_names]
    class_names, labels = classes_of(declared, settings.data.case_sensitive, are_cells=True)
    labels_of = np.split(labels, np.cumsum([len(each.class_names) for each in collections])[:-1])
    for each, own in zip(collections, labels_of, strict=True):
        if len(set(own.tolist())) < len(own):
            raise C2PromptError(f"Site {each.site} spells one class in two ways. Give its images of that one name.")
    classes, splits = zip(*map(rows_of, collections), strict=True)
    sizes, stated = [each.images for each in collections], [each.phase for each in collections]
    first = min((phase for phase in stated if phase is not None), default=None)
    catalogue = Catalogue(
        class_names,
        join([np.append(own, 0)[rows] for own, rows in zip(labels_of, classes, strict=True)]),
        join(splits),
        sites=np.repeat([each.site for each in collections], sizes),
        phases=None if first is None else np.repeat([first if phase is None else phase for phase in stated], sizes),
    )
    return catalogue, labels_of


def _numbered(plan: Plan, catalogue: Catalogue, clients: list[str]) -> Plan:
    """With the clients numbered as in `clients`, to which any new ones are added."""
    own = [*site_names(catalogue), *site_names(catalogue, Split.UNLABELLED)][: plan.clients]
    clients += [name for name in own if name not in clients]
    number = [clients.index(name) for name in own]
    tasks = [
        replace(
            task,
            train={number[client]: rows for client, rows in task.train.items()},
            spans=task.spans and {number[client]: span for client, span in task.spans.items()},
            unlabelled=frozenset(number[client] for client in task.unlabelled),
            members=tuple(number[client] for client in task.members),
        )
        for task in plan.tasks
    ]
    return replace(plan, tasks=tuple(tasks), clients=len(clients))
