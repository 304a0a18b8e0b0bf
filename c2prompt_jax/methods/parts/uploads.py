"""From the clients' training to the `Uploads` that a rule sees, and from those to one shared copy."""

from typing import Any

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.aggregation.interface import prompts_and_head
from c2prompt_jax.base.arrays import Array, PyTree, average_rows, for_each, take
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.markers import MARKERS, Memory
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
    heads: Heads,
    federation: Federation,
    now: Round,
    clients: Clients,
    own: PyTree = None,
    **options: Any,
) -> tuple[Uploads, PyTree]:
    """Sends every client the same `prompts` and its task's head, and trains both. Also returns the objective's tally.

    The objective's `params` are a dict of `prompts` and `head`. `own` and `options` go to `clients.minimise`.
    """
    params = {"prompts": for_each(federation.clients, prompts), "head": heads_of(heads, federation, now.task_ids)}
    return _train(objective, params, federation, now, clients, own, options)


def train_copies(
    objective: Objective,
    params: PyTree,
    federation: Federation,
    now: Round,
    clients: Clients,
    own: PyTree = None,
    **options: Any,
) -> tuple[Uploads, PyTree]:
    """Sends every client the same `params`, any pytree, and trains them. Otherwise it is as `train_shared`.

    A `Memory` among the params stands for each client's own part, which `keep` can store again.
    """
    return _train(objective, for_each_client(federation, params), federation, now, clients, own, options)


def for_each_client(federation: Federation, values: PyTree) -> PyTree:
    """Gives shared `values` a client axis, without copying them. A marker such as `Memory` stays as it is."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, MARKERS) else for_each(federation.clients, leaf), values)


def _train(
    objective: Objective,
    params: PyTree,
    federation: Federation,
    now: Round,
    clients: Clients,
    own: PyTree,
    options: dict[str, Any],
) -> tuple[Uploads, PyTree]:
    trained = clients.minimise("training", objective, params, Recipe.of(federation.train), own, **options)
    sent_back = jax.tree.map(lambda leaf: None if isinstance(leaf, Memory) else leaf, params)
    return uploads_of(trained, prompts_and_head(sent_back)[0], federation, now), trained.tally


def store_shared(prompts: PyTree, uploads: Uploads) -> PyTree:
    """FedAvg: the one copy of `prompts` becomes the mean of the active clients', by their images."""
    stacked = jax.tree.map(lambda leaf: leaf[None], prompts)
    return take(average_rows(stacked, jnp.zeros_like(uploads.task_ids), uploads.prompts, uploads.images), 0)
