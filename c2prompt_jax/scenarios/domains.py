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
from c2prompt_jax.scenarios.plan import Plan, Task, by_client, capped, check_size, join, last_phases, no_rows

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
    unlabelled: str | None = None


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
    names = sorted(set(domains.tolist()), key=natural_key)
    without_labels = set(domains[catalogue.rows(Split.UNLABELLED)].tolist())
    order, held_out, unlabelled = _choose_domains(settings, names, without_labels, seed)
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
        images = by_client(train, owners), test, validation
        tasks.append(Task(classes, phase, last_phase, *images, order[index], members=tuple(members.tolist())))

    def unlabelled_images(domain: str) -> np.ndarray:
        """They are chosen without a look at any label."""
        rows = join([rows_of(domain, split) for split in (Split.TRAIN, Split.UNLABELLED)])
        most = settings.max_train_per_class and settings.max_train_per_class * len(catalogue.class_names)
        return random_for(seed, "unlabelled images").permutation(rows)[:most]

    unseen = no_rows()
    if held_out is not None:
        splits = [Split.TEST, Split.VALIDATION] + [Split.TRAIN] * (held_out not in unlabelled)
        unseen = capped(catalogue, join([rows_of(held_out, split) for split in splits]), settings.max_test_per_class)
    further = tuple(filter(len, map(unlabelled_images, unlabelled)))
    return Plan(
        tuple(tasks), settings.clients, phases, settings.rounds_per_phase, TASK_KNOWN, unseen, held_out, further
    )


def _choose_domains(
    settings: Settings, names: list[str], without_labels: set[str], seed: int
) -> tuple[list[str], str | None, list[str]]:
    """Those that are trained on, the one that is held out, and those whose clients have no labels."""
    held_out, named = (
        None if name is None else names[find_name(name, names, f"scenario.{field}")]
        for field, name in (("held_out", settings.held_out), ("unlabelled", settings.unlabelled))
    )
    if named and held_out not in (None, named):
        raise C2PromptError(
            f"The domain {named} of scenario.unlabelled is scored as the held-out one, but scenario.held_out is "
            f"{held_out}. Set that to None."
        )
    unlabelled = [name for name in names if name == named or name in without_labels]
    held_out = held_out or named or next(iter(unlabelled), None)
    order = [names[find_name(name, names, "domain in scenario.order")] for name in settings.order or ()]
    if len(set(order) - {held_out, *unlabelled}) < len(order):
        raise C2PromptError("scenario.order must name each domain once, and not the held-out one or an unlabelled one.")
    shuffled = random_for(seed, "domain order").permutation(names).tolist()
    order = order or [name for name in shuffled if name not in (held_out, *unlabelled)]
    if len(order) < settings.groups:
        raise C2PromptError(
            f"scenario.groups is {settings.groups}, and each group needs a domain to train on, but there are only "
            f"{len(order)}. Lower scenario.groups, unset scenario.held_out, or add domains."
        )
    return order, held_out, unlabelled


def _divide(labels: np.ndarray, clients: int, beta: float | None, seed: int) -> np.ndarray:
    if not len(labels):
        return no_rows()
    if beta is None:
        return partition.even(labels, clients, seed=seed)
    return partition.dirichlet(labels, clients, beta, seed=seed)
