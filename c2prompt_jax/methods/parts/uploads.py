"""From the clients' training to the `Uploads` that a rule sees, and from those to one shared copy."""

from typing import Any

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.aggregation.interface import prompts_and_head
from c2prompt_jax.base.arrays import Array, PyTree, average_rows, for_each, take
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.objective import Objective
from c2prompt_jax.methods.parts.heads import Heads, heads_of
from c2prompt_jax.methods.recipe import Recipe
from c2prompt_jax.methods.requests import Trained
from c2prompt_jax.scenarios.rounds import Round


def by_real_class(values: Array, federation: Federation, now: Round) -> Array:
    """Moves the last axis of `values` [K, ..., Y] from each client's own classes to the real ones, [K, ..., C]."""
    return _scatter_classes(values, federation.task_classes[now.task_ids], jnp.zeros(federation.class_count))


@jax.jit
def _scatter_classes(values: Array, classes: Array, blank: Array) -> Array:
    def scatter(values: Array, classes: Array) -> Array:
        return jnp.zeros((*values.shape[:-1], len(blank)), values.dtype).at[..., classes].add(values)

    return jax.vmap(scatter)(values, classes)


def uploads_of(trained: Trained, previous: PyTree, federation: Federation, now: Round) -> Uploads:
    """What a rule sees of clients that started from the prompts `previous`.

    If they trained a dict of `prompts` and `head`, it is taken apart. Any other pytree counts as the prompts.
    """
    prompts, heads = prompts_and_head(trained.params)
    return Uploads(
        prompts=prompts,
        previous=previous,
        histograms=None,
        class_counts=by_real_class(jnp.asarray(now.class_counts), federation, now),
        active=jnp.asarray(now.active),
        task_ids=jnp.asarray(now.task_ids),
        round=jnp.asarray(now.number),
        heads=heads,
        losses=trained.losses,
    )


def no_uploads(federation: Federation, now: Round) -> Uploads:
    """For a method that leaves a rule nothing to aggregate."""
    return uploads_of(Trained({}, None, jnp.zeros(federation.clients)), {}, federation, now)


def train_shared(
    objective: Objective,
    prompts: PyTree,
    heads: Heads | None,
    federation: Federation,
    now: Round,
    clients: Clients,
    own: PyTree = None,
    **options: Any,
) -> tuple[Uploads, PyTree]:
    """Sends every client the same `prompts` and its task's head, and trains both. Also returns the objective's tally.

    The objective's `params` are a dict of `prompts` and `head` or, if `heads` is None, just the prompts.
    `options` go to `clients.minimise`.
    """
    copies = for_each(federation.clients, prompts)
    params = copies if heads is None else {"prompts": copies, "head": heads_of(heads, federation, now.task_ids)}
    trained = clients.minimise("training", objective, params, Recipe.of(federation.train), own, **options)
    return uploads_of(trained, prompts_and_head(params)[0], federation, now), trained.tally


def store_shared(prompts: PyTree, uploads: Uploads) -> PyTree:
    """FedAvg: the one copy of `prompts` becomes the mean of the active clients', by their images."""
    stacked = jax.tree.map(lambda leaf: leaf[None], prompts)
    return take(average_rows(stacked, jnp.zeros_like(uploads.task_ids), uploads.prompts, uploads.images), 0)
