"""The classes stay the same, and each task is a domain. Groups of clients hold different domains at any one time.

In each phase after the first, a new domain arrives at the group that has had its current domain for longest.
"""

from dataclasses import dataclass

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import ClientCount, Count, Positive, RoundCount
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.base.text import find_name, natural_key
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.equations import partition
from c2prompt_jax.scenarios.plan import Plan, Task, by_client, capped, check_size, last_phases, no_rows

TASK_KNOWN = False


@dataclass(frozen=True)
class Settings:
    name: str = "domains"
    clients: ClientCount = 4
    groups: Count = 2
    rounds_per_phase: RoundCount = 3
    order: tuple[str, ...] | None = None
    held_out: str | None = None
    beta: Positive | None = None
    max_train_per_class: Count | None = None
    max_test_per_class: Count | None = None


def check(settings: Settings, class_count: int) -> None:
    if settings.groups > settings.clients:
        raise C2PromptError(
            f"scenario.groups is {settings.groups}, but there are only {settings.clients} clients. Lower it."
        )


def plan(settings: Settings, catalogue: Catalogue, seed: int) -> Plan:
    if catalogue.domains is None:
        raise C2PromptError(
            "The domains scenario needs data with domains: folders of <domain>/<class>/<image>, a table with a "
            "domain column, data.name=domainnet, or Arrays with `domains`."
        )
    check(settings, len(catalogue.class_names))
    domains = catalogue.domains
    order, held_out = _choose_domains(settings, sorted(set(domains.tolist()), key=natural_key), seed)
    starts = [(max(0, index + 1 - settings.groups), index % settings.groups) for index in range(len(order))]
    phases = starts[-1][0] + 1
    check_size(settings.clients, phases, "scenario.clients and the domains")

    def rows_of(domain: str, split: Split) -> np.ndarray:
        rows = catalogue.rows(split)
        return rows[domains[rows] == domain]

    tasks = []
    for index, ((phase, group), last_phase) in enumerate(zip(starts, last_phases(starts, phases), strict=True)):
        random = random_for(seed, "domain images", index)
        train = capped(catalogue, random.permutation(rows_of(order[index], Split.TRAIN)), settings.max_train_per_class)
        members = np.arange(group, settings.clients, settings.groups)
        owners = members[_divide(catalogue.labels[train], len(members), settings.beta, random.randint(2**31))]
        test, validation = (
            capped(catalogue, rows_of(order[index], split), settings.max_test_per_class)
            for split in (Split.TEST, Split.VALIDATION)
        )
        classes = tuple(range(len(catalogue.class_names)))
        tasks.append(Task(classes, phase, last_phase, by_client(train, owners), test, validation, order[index]))

    unseen = no_rows()
    if held_out is not None:
        everything = np.concatenate([rows_of(held_out, split) for split in (Split.TEST, Split.VALIDATION, Split.TRAIN)])
        unseen = capped(catalogue, everything, settings.max_test_per_class)
    return Plan(tuple(tasks), settings.clients, phases, settings.rounds_per_phase, TASK_KNOWN, unseen, held_out)


def _choose_domains(settings: Settings, names: list[str], seed: int) -> tuple[list[str], str | None]:
    held_out = None if settings.held_out is None else names[find_name(settings.held_out, names, "scenario.held_out")]
    order = [names[find_name(name, names, "domain in scenario.order")] for name in settings.order or ()]
    if len({*order, held_out}) <= len(order):
        raise C2PromptError("scenario.order must name each domain once, and not the held-out one.")
    shuffled = random_for(seed, "domain order").permutation(names).tolist()
    order = order or [name for name in shuffled if name != held_out]
    if len(order) < settings.groups:
        raise C2PromptError(
            f"scenario.groups is {settings.groups}, and each group needs a domain to train on, but there are only "
            f"{len(order)}. Lower scenario.groups, unset scenario.held_out, or add domains."
        )
    return order, held_out


def _divide(labels: np.ndarray, clients: int, beta: float | None, seed: int) -> np.ndarray:
    if not len(labels):
        return no_rows()
    if beta is None:
        return partition.even(labels, clients, seed=seed)
    return partition.dirichlet(labels, clients, beta, seed=seed)
