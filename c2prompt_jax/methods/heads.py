"""A linear head for each task: a dict of `weight` [T, Y, D] and `bias` [T, Y]."""

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.arrays import Array, PyTree, einsum, take, where_rows
from c2prompt_jax.methods.interface import Federation, Round, Trained, pytree
from c2prompt_jax.seeds import random_for

Heads = dict[str, Array]


def initial_heads(federation: Federation) -> Heads:
    tasks, classes = federation.task_classes.shape
    bound = federation.width**-0.5
    shared = random_for(federation.seed, "head").uniform(-bound, bound, (classes, federation.width + 1))
    rows = np.tile(shared.astype(np.float32), (tasks, 1, 1))
    return {"weight": jnp.asarray(rows[..., :-1]), "bias": jnp.asarray(rows[..., -1])}


def apply_head(head: Heads, features: Array) -> Array:
    return einsum("bd,yd->by", features, head["weight"]) + head["bias"]


@jax.jit
def store_heads(heads: Heads, uploaded: Heads, now: Round, active: Array) -> Heads:
    """Averages each row over the task's clients, by their images of its class. A lone client's rows are copied."""
    return _average_rows(heads, uploaded, jnp.maximum(now.task_ids, 0), now.class_counts * active[:, None])


@pytree
class Classifier:
    """Every task's head, and one over the real classes whose rows are the means of the started tasks' rows."""

    by_task: Heads
    by_class: Heads

    @staticmethod
    def of(heads: Heads, federation: Federation, now: Round) -> "Classifier":
        rows = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), heads)
        blank = jax.tree.map(lambda leaf: jnp.zeros((federation.class_count, *leaf.shape[1:])), rows)
        in_use = federation.class_mask & now.started_tasks[:, None]
        return Classifier(heads, _average_rows(blank, rows, federation.task_classes.ravel(), in_use.ravel()))

    def __call__(self, features: Array, task: Array | None) -> Array:
        return apply_head(self.by_class if task is None else take(self.by_task, task), features)


@jax.jit
def _average_rows(previous: Heads, rows: Heads, destinations: Array, counts: Array) -> Heads:
    totals = jax.ops.segment_sum(counts * 1.0, destinations, len(previous["bias"]))
    weights = counts / jnp.maximum(totals[destinations], 1)
    weighted = {"weight": rows["weight"] * weights[..., None], "bias": rows["bias"] * weights}
    weighted = where_rows(counts > 0, weighted, jax.tree.map(jnp.zeros_like, weighted))
    averaged = jax.tree.map(lambda leaf: jax.ops.segment_sum(leaf, destinations, len(totals)), weighted)
    return where_rows(totals > 0, averaged, previous)


def by_real_class(values: Array, federation: Federation, now: Round) -> Array:
    """Moves the last axis of `values` [K, ..., Y] from each client's own classes to the real ones, [K, ..., C]."""
    return _scatter_classes(values, federation.task_classes[now.task_ids], jnp.zeros(federation.class_count))


@jax.jit
def _scatter_classes(values: Array, classes: Array, blank: Array) -> Array:
    def scatter(values: Array, classes: Array) -> Array:
        return jnp.zeros((*values.shape[:-1], len(blank)), values.dtype).at[..., classes].add(values)

    return jax.vmap(scatter)(values, classes)


def uploads_of(trained: Trained, previous: PyTree, federation: Federation, now: Round) -> Uploads:
    """The uploads of clients that trained a dict of `prompts` and `head`."""
    return Uploads(
        prompts=trained.params["prompts"],
        previous=previous,
        histograms=None,
        class_counts=by_real_class(jnp.asarray(now.class_counts), federation, now),
        active=jnp.asarray(now.active),
        task_ids=jnp.asarray(now.task_ids),
        round=jnp.asarray(now.number),
        heads=trained.params["head"],
        losses=trained.losses,
    )
