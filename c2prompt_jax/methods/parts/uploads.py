"""A round's exchange between server and clients, as most methods have it."""

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, average_rows, size_in_bytes, take
from c2prompt_jax.methods.interface import Clients, Federation, Objective, Recipe, Round, Trained
from c2prompt_jax.methods.parts.heads import Heads, heads_of


def by_real_class(values: Array, federation: Federation, now: Round) -> Array:
    """Moves the last axis of `values` [K, ..., Y] from each client's own classes to the real ones, [K, ..., C]."""
    return _scatter_classes(values, federation.task_classes[now.task_ids], jnp.zeros(federation.class_count))


@jax.jit
def _scatter_classes(values: Array, classes: Array, blank: Array) -> Array:
    def scatter(values: Array, classes: Array) -> Array:
        return jnp.zeros((*values.shape[:-1], len(blank)), values.dtype).at[..., classes].add(values)

    return jax.vmap(scatter)(values, classes)


def uploads_of(trained: Trained, previous: PyTree, federation: Federation, now: Round) -> Uploads:
    """The uploads of clients that trained a dict of `prompts` and `head`, starting from the prompts `previous`."""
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


def train_shared(
    objective: Objective,
    prompts: PyTree,
    heads: Heads,
    federation: Federation,
    now: Round,
    clients: Clients,
    own: PyTree = None,
) -> tuple[Uploads, PyTree]:
    """Sends every client the same `prompts` and its head, and trains both. Also returns the objective's tally."""
    copies = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (federation.clients, *leaf.shape)), prompts)
    params = {"prompts": copies, "head": heads_of(heads, federation, now.task_ids)}
    trained = clients.minimise("training", objective, params, Recipe.of(federation.train), own)
    clients.count_traffic(up=size_in_bytes(take(params, 0)), down=size_in_bytes(take(params, 0)))
    return uploads_of(trained, copies, federation, now), trained.tally


def store_shared(prompts: PyTree, uploads: Uploads) -> PyTree:
    """FedAvg: the one copy of `prompts` becomes the mean of the active clients', by their images."""
    stacked = jax.tree.map(lambda leaf: leaf[None], prompts)
    return take(average_rows(stacked, jnp.zeros_like(uploads.task_ids), uploads.prompts, uploads.images), 0)
