"""A linear head for each task: a dict of `weight` [T, Y, D] and `bias` [T, Y].

Where the task is not known at test time, all tasks with a class share one row for it: that of the first.
"""

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, average_rows, einsum, pytree, take
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.scenarios.rounds import Round

Heads = dict[str, Array]


def initial_heads(federation: Federation) -> Heads:
    """A head for each task, all with the same values: `weight` [T, Y, D] and `bias` [T, Y]."""
    tasks, classes = federation.task_classes.shape
    bound = federation.width**-0.5
    shared = random_for(federation.seed, "head").uniform(-bound, bound, (classes, federation.width + 1))
    rows = np.tile(shared.astype(np.float32), (tasks, 1, 1))
    return {"weight": jnp.asarray(rows[..., :-1]), "bias": jnp.asarray(rows[..., -1])}


def initial_class_head(federation: Federation) -> Heads:
    """One head over all real classes: `weight` [C, D] and `bias` [C]."""
    bound = federation.width**-0.5
    rows = random_for(federation.seed, "head").uniform(-bound, bound, (federation.class_count, federation.width + 1))
    return {"weight": jnp.asarray(rows[:, :-1], jnp.float32), "bias": jnp.asarray(rows[:, -1], jnp.float32)}


def apply_head(head: Heads, features: Array) -> Array:
    """The logits [B, Y] that one head gives features [B, D]."""
    return einsum("bd,yd->by", features, head["weight"]) + head["bias"]


def heads_of(heads: Heads, federation: Federation, tasks: np.ndarray) -> Heads:
    """The head that each of `tasks` trains."""
    return take(_flat(heads), _stored_rows(federation)[tasks])


def store_heads(heads: Heads, federation: Federation, now: Round, uploads: Uploads) -> Heads:
    """Averages each row over its clients, by their images of its class. A lone client's rows are copied."""
    counts = now.class_counts * np.asarray(uploads.active)[:, None]
    rows = average_rows(
        _flat(heads), _stored_rows(federation)[now.task_ids].ravel(), _flat(uploads.heads), counts.ravel()
    )
    return jax.tree.map(lambda new, old: new.reshape(old.shape), rows, heads)


def _flat(heads: Heads) -> Heads:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), heads)


def _stored_rows(federation: Federation) -> np.ndarray:
    """Where each task's row [T, Y] is stored, among all tasks' rows."""
    classes = federation.task_classes
    own = np.arange(classes.size).reshape(classes.shape)
    if federation.task_known:
        return own
    first = np.full(federation.class_count, classes.size)
    np.minimum.at(first, classes[federation.class_mask], own[federation.class_mask])
    return np.where(federation.class_mask, first[classes], own)


@pytree
class Classifier:
    """Every task's head, and one over the real classes whose rows are the means of the started tasks' rows."""

    by_task: Heads
    by_class: Heads

    @staticmethod
    def of(heads: Heads, federation: Federation, now: Round) -> "Classifier":
        heads = heads_of(heads, federation, np.arange(len(now.started_tasks)))
        blank = jax.tree.map(lambda leaf: jnp.zeros((federation.class_count, *leaf.shape[2:])), heads)
        in_use = federation.class_mask & now.started_tasks[:, None]
        return Classifier(heads, average_rows(blank, federation.task_classes.ravel(), _flat(heads), in_use.ravel()))

    @staticmethod
    def of_classes(head: Heads, federation: Federation) -> "Classifier":
        """From one head over all real classes."""
        return Classifier(take(head, federation.task_classes), head)

    def __call__(self, features: Array, task: Array | None) -> Array:
        return apply_head(self.by_class if task is None else take(self.by_task, task), features)
