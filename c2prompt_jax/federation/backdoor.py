"""BadNets (Gu et al., 2017): simulated clients stamp some of their images, and label those as one class."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.base.settings import FederationSettings
from c2prompt_jax.base.text import find_name
from c2prompt_jax.data.catalogue import Catalogue, Split
from c2prompt_jax.scenarios.plan import Plan, Task, join


class Backdoored(NamedTuple):
    plan: Plan
    catalogue: Catalogue  # With a further row for each stamped image.
    originals: np.ndarray  # The row that each of those is a copy of.


def with_backdoor(plan: Plan, catalogue: Catalogue, settings: FederationSettings, seed: int) -> Backdoored:
    """In each task that has the attackers' class, training and test images of the other classes are stamped."""
    target, originals = _target_class(plan, catalogue, settings), list[np.ndarray]()

    def copies_of(rows: np.ndarray) -> np.ndarray:
        first = len(catalogue.labels) + sum(map(len, originals))
        originals.append(rows)
        return first + np.arange(len(rows))

    def poisoned(rows: np.ndarray, *position: int) -> np.ndarray:
        others = random_for(seed, "backdoor", *position).permutation(np.flatnonzero(catalogue.labels[rows] != target))
        chosen, changed = others[: round(settings.backdoor_share * len(others))], rows.copy()
        changed[chosen] = copies_of(rows[chosen])
        return changed

    def attacked(index: int, task: Task) -> Task:
        attackers = sorted(task.train.keys() & set(settings.backdoor_clients))
        train = {**task.train, **{client: poisoned(task.train[client], index, client) for client in attackers}}
        return replace(task, train=train, stamped=copies_of(task.test[catalogue.labels[task.test] != target]))

    tasks = tuple(attacked(index, task) if target in task.classes else task for index, task in enumerate(plan.tasks))
    count = len(copied := join(originals))
    labels, splits = (
        np.append(catalogue.labels, [target] * count),
        np.append(catalogue.splits, [Split.UNDECIDED] * count),
    )
    return Backdoored(replace(plan, tasks=tasks), Catalogue(catalogue.class_names, labels, splits), copied)


def _target_class(plan: Plan, catalogue: Catalogue, settings: FederationSettings) -> int:
    held = [
        label for task in plan.tasks if task.train.keys() & set(settings.backdoor_clients) for label in task.classes
    ]
    if not held:
        raise C2PromptError("federation.backdoor_clients names only clients that have no images. Choose others.")
    if settings.backdoor_class is None:
        return held[0]
    target = find_name(settings.backdoor_class, catalogue.class_names, "federation.backdoor_class")
    if target not in held:
        raise C2PromptError(
            f"federation.backdoor_class is {settings.backdoor_class}, which is in no task of "
            f"federation.backdoor_clients. Choose one that is, such as {catalogue.class_names[held[0]]}."
        )
    return target
