"""Divides labelled images among tasks and clients. Each function gives one number for each entry of a label array."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import Count, Index, Positive, Seed, parse_value
from c2prompt_jax.base.seeds import random_for

_DRAWS, _MOST_SHARES = 200, 200_000  # For a task. A large one gets fewer draws, so that a refusal is still quick.
_MILDER_BETAS = (0.1, 0.5, 1.0, 10.0, 100.0)


def consecutive(labels: ArrayLike, tasks: int) -> np.ndarray:
    """Each image's task [N], when the sorted classes are cut into `tasks` runs that differ by at most one class.

    >>> consecutive([7, 3, 5, 3, 9], tasks=2).tolist()
    [1, 0, 0, 0, 1]
    """
    classes, tasks = _classes(labels), parse_value(Count, tasks, "tasks")
    if tasks > (count := classes.max() + 1):
        raise C2PromptError(f"{count} classes cannot fill {tasks} tasks. Ask for at most {count}.")
    return np.asarray(classes * tasks // count)


def even(labels: ArrayLike, clients: int, *, seed: int = 0) -> np.ndarray:
    """Each image's client [N], such that clients differ by at most one image, in each class and in all.

    >>> np.bincount(even([0, 0, 0, 1, 1, 1], clients=2)).tolist()
    [3, 3]
    """
    classes, clients = _classes(labels), parse_value(Count, clients, "clients")
    shuffled = random_for(parse_value(Seed, seed, "seed"), "even partition").permutation(len(classes))
    return np.asarray(np.lexsort([shuffled, classes]).argsort() % clients)


def dirichlet(
    labels: ArrayLike, clients: int, beta: float, *, seed: int = 0, min_images: int = 0, tasks: ArrayLike | None = None
) -> np.ndarray:
    """Each image's client [N]. A class's shares follow Dirichlet(β), and each of its images is drawn by those shares.

    The draw is repeated, at most 200 times, until every client has `min_images`. With `tasks` [N], each task is
    drawn by itself, and the minimum holds within each.

    >>> owners = dirichlet([0, 0, 0, 1, 1, 1], clients=2, beta=0.001, min_images=3)
    >>> len(set(owners[:3])), len(set(owners))
    (1, 2)
    """
    classes, clients = _classes(labels), parse_value(Count, clients, "clients")
    beta, seed = parse_value(Positive, beta, "beta"), parse_value(Seed, seed, "seed")
    min_images = parse_value(Index, min_images, "min_images")
    groups = np.zeros_like(classes) if tasks is None else _classes(tasks, "tasks")
    if len(groups) != len(classes):
        raise C2PromptError(f"tasks must have one entry for each of the {len(classes)} labels, but has {len(groups)}.")

    order = np.lexsort([random_for(seed, "partition order").permutation(len(classes)), classes, groups])
    by_task = np.split(classes[order], np.flatnonzero(np.diff(groups[order])) + 1)
    sizes = [np.unique(task, return_counts=True)[1] for task in by_task]
    counts = list(_best_counts(sizes, clients, beta, seed, min_images))
    if (fewest := min(map(_fewest, counts))) < min_images:
        raise C2PromptError(_remedy(sizes, clients, beta, seed, min_images, fewest))
    by_class = np.concatenate(counts)
    return np.repeat(np.tile(np.arange(clients), len(by_class)), by_class.ravel())[order.argsort()]


def _classes(labels: ArrayLike, name: str = "labels") -> np.ndarray:
    given = np.asarray(labels)
    if given.ndim != 1 or not given.size:
        raise C2PromptError(f"{name} must have one entry for each image, but has shape {given.shape}.")
    return np.unique(given, return_inverse=True)[1]


def _best_counts(sizes: list[np.ndarray], clients: int, beta: float, seed: int, least: int) -> Iterator[np.ndarray]:
    """For each task, the counts [class, client] of the first draw that suffices, or else of the best one."""
    for task, class_sizes in enumerate(sizes):
        random, shape = random_for(seed, "dirichlet partition", task), (len(class_sizes), clients)
        best = np.full(shape, -1)
        for _ in range(int(np.clip(_MOST_SHARES // best.size, 5, _DRAWS))):
            # In logarithms, since a small β underflows every one of NumPy's gamma draws.
            shares = softmax(np.log(random.gamma(beta + 1, size=shape)) - random.exponential(size=shape) / beta, axis=1)
            counts = np.array([random.multinomial(*pair) for pair in zip(class_sizes, shares, strict=True)])
            best = max(best, counts, key=_fewest)
            if _fewest(best) >= least:
                break
        yield best


def _fewest(counts: np.ndarray) -> int:
    return int(counts.sum(0).min())


def _remedy(sizes: list[np.ndarray], clients: int, beta: float, seed: int, least: int, reached: int) -> str:
    """Names only settings that have been drawn successfully with this seed."""

    def works(clients: int, beta: float) -> bool:
        return all(_fewest(counts) >= least for counts in _best_counts(sizes, clients, beta, seed, least))

    smallest = min(int(task.sum()) for task in sizes)
    most = min(clients - 1, smallest // least)
    milder = next((f"beta={other}" for other in _MILDER_BETAS if other > beta and works(clients, other)), None)
    halved = (most >> halvings for halvings in range(most.bit_length()))
    fewer = next((f"clients={other}" for other in halved if works(other, beta)), None)
    options = " or ".join(option for option in (f"min_images={reached}", milder, fewer) if option)
    return (
        f"No draw with beta={beta} gives each of {clients} clients {least} images of every task, "
        f"the smallest of which has {smallest}. It works with {options}."
    )
