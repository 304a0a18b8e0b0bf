"""One client's work, as pure functions. `devices.over_clients` maps them over clients.

Each takes `(frozen, tables, shared, own)`: the backbone, the images and kept results on its device, what all clients
share, and what is this client's own.
"""

from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.base.arrays import Array, PyTree, take, where_rows
from c2prompt_jax.data.views import view
from c2prompt_jax.methods.interface import STATIC, Batch, Objective, mean_weights, pytree

Tables = dict[str, Array]  # "images" [row, ...], and any kept result [row, flipped, ...]


@pytree
class Frozen:
    backbone: Backbone
    first_block: int = field(metadata=STATIC)


class Feed(NamedTuple):
    """Examples. A scanned function gets them as [step, micro-batch, B], and any other as [B]."""

    rows: Array  # In the tables.
    labels: Array
    mask: Array
    flips: Array | None
    boxes: Array | None
    images: Array | None  # Only if they are needed, and not in the tables.


class Client(NamedTuple):
    class_mask: Array
    own: PyTree = None
    start: PyTree = None  # The parameters that training started with.
    label_tokens: Array | None = None


class Segment(NamedTuple):
    """The steps of one call. They are the same for all clients, so that loops and branches stay so under vmap."""

    steps: Array
    micro_batches: Array  # [step]
    with_tokens: Array  # [step]


@pytree
class Descent:
    objective: Objective
    learning_rate: Array | float
    optimizer: str = field(metadata=STATIC)

    @property
    def transformation(self) -> optax.GradientTransformation:
        return {"adam": optax.adam, "sgd": optax.sgd}[self.optimizer](self.learning_rate)


@pytree
class Fold:
    function: Callable[[Backbone, PyTree, Batch], PyTree]
    combine: Callable[[PyTree, PyTree], PyTree] = field(metadata=STATIC)


def as_pytree(function: Callable[..., PyTree]) -> Partial:
    return function if isinstance(function, Partial) else Partial(function)


def add(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, first, second)


def table_name(name: str, with_tokens: bool) -> str:
    return f"{name} with tokens" if with_tokens else name


def observe(frozen: Frozen, tables: Tables, client: Client, feed: Feed, with_tokens: bool = False) -> Batch:
    """The batch as a method sees it. What the tables do not keep is computed."""
    backbone, block, size = frozen.backbone, frozen.first_block, frozen.backbone.architecture.image_size
    pixels = view(_images(tables, feed, size), feed.boxes, feed.flips, size)
    hidden = _kept(tables, "hidden", feed, lambda: backbone.encode(pixels, block))
    query = _kept(tables, "query", feed, lambda: backbone.finish(hidden, block))
    if with_tokens:
        tokens = take(client.label_tokens, feed.labels)
        hidden = _kept(tables, table_name("hidden", True), feed, lambda: backbone.encode(pixels, block, tokens))
    return Batch(pixels, hidden, query, feed.labels, feed.mask, client.class_mask)


def _images(tables: Tables, feed: Feed, size: int) -> Array:
    if "images" in tables:
        return tables["images"][feed.rows]
    # Work that `pixel_use` has found to read only queries is given none, and the compiler drops this stand-in.
    return jnp.zeros((len(feed.rows), size, size, 3), jnp.uint8) if feed.images is None else feed.images


def _kept(tables: Tables, name: str, feed: Feed, compute: Callable[[], PyTree]) -> PyTree:
    if name not in tables:
        return compute()
    return tables[name][feed.rows, 0 if feed.flips is None else feed.flips.astype(int)]


def gradient(
    frozen: Frozen,
    tables: Tables,
    objective: Objective,
    client: Client,
    params: PyTree,
    feed: Feed,
    weights: dict[str, Array],
    with_tokens: bool,
    totals: dict[str, Array] | None = None,
) -> tuple[PyTree, tuple[dict[str, Array], PyTree]]:
    """One micro-batch's part of the gradient, of each term and of the tally.

    `totals` are the whole batch's terms, if the objective combines them and this is only a part of the batch.
    """
    batch = observe(frozen, tables, client, feed, with_tokens)
    teach = partial(objective.teach, frozen.backbone, client.start, client.own, batch)
    batch = batch._replace(targets=_kept(tables, table_name("targets", with_tokens), feed, teach))

    def loss(params: PyTree) -> tuple[Array, tuple[dict[str, Array], PyTree]]:
        terms, tally = objective.terms(frozen.backbone, params, client.own, batch)
        weighted = {name: (weights.get(name, weights["mean"]) * term).sum() for name, term in terms.items()}
        whole = (
            weighted if totals is None else {n: totals[n] + t - jax.lax.stop_gradient(t) for n, t in weighted.items()}
        )
        return jnp.stack(list((objective.combine(client.own, whole) or whole).values())).sum(), (weighted, tally)

    return jax.grad(loss, has_aux=True)(params)


def descend(frozen: Frozen, tables: Tables, shared: tuple[Descent, Segment], own: PyTree) -> PyTree:
    """Scans the optimiser over a segment. Returns (params, optimiser state), the losses by step, and the tally."""
    (descent, segment), (client, (params, optimiser_state), feed) = shared, own

    @jax.jit  # So that asking for its shapes does not trace it a second time.
    def part_gradient(
        params: PyTree, part: Feed, weights: dict[str, Array], with_tokens: Array, totals: PyTree
    ) -> PyTree:
        either = partial(gradient, frozen, tables, descent.objective, client, params, part, weights, totals=totals)
        if client.label_tokens is None:
            return either(False)
        return jax.lax.cond(with_tokens, partial(either, True), partial(either, False))

    def weigh(batch: Feed) -> dict[str, Array]:
        labels, mask = batch.labels.ravel(), batch.mask.ravel()
        weights = {"mean": mean_weights(mask), **descent.objective.weights(client.own, labels, mask)}
        return {name: weight.reshape(batch.mask.shape) for name, weight in weights.items()}

    first = take(feed, 0)
    nothing = _zeros(part_gradient, params, take(first, 0), take(weigh(first), 0), segment.with_tokens[0], None)
    no_terms, no_tally = nothing[1]
    combine = partial(descent.objective.combine, client.own)

    def step(index: Array, carry: PyTree) -> PyTree:
        (params, optimiser_state), losses, tally = carry
        batch = take(feed, index)
        weights = weigh(batch)

        def over_parts(keep: Callable[[PyTree], PyTree], totals: PyTree) -> PyTree:
            def accumulate(part: Array, so_far: PyTree) -> PyTree:
                found = part_gradient(
                    params, take(batch, part), take(weights, part), segment.with_tokens[index], totals
                )
                return add(so_far, keep(found))

            return _loop(segment.micro_batches[index], len(batch.mask), accumulate, keep(nothing))

        needs_totals = len(batch.mask) > 1 and combine(no_terms) is not None
        totals = over_parts(lambda found: found[1][0], None) if needs_totals else None
        gradients, (terms, tallied) = over_parts(lambda found: found, totals)
        terms = combine(terms) or terms
        updates, next_state = descent.transformation.update(gradients, optimiser_state)
        # A client that has run out of batches keeps everything, Adam's count included.
        trained = where_rows(batch.mask.any(), (optax.apply_updates(params, updates), next_state), carry[0])
        return trained, {name: losses[name].at[index].set(terms[name]) for name in terms}, add(tally, tallied)

    no_losses = {name: jnp.zeros(len(feed.mask)) for name in combine(no_terms) or no_terms}
    return _loop(segment.steps, len(feed.mask), step, ((params, optimiser_state), no_losses, no_tally))


def start_optimiser(frozen: Frozen, tables: Tables, descent: Descent, params: PyTree) -> PyTree:
    return params, descent.transformation.init(params)


def total(frozen: Frozen, tables: Tables, shared: tuple[Fold, Segment], own: tuple[Client, Feed]) -> PyTree:
    """Folds a function over a segment's batches."""
    (fold, segment), (client, feed) = shared, own

    @jax.jit
    def evaluate(part: Feed) -> PyTree:
        return fold.function(frozen.backbone, client.own, observe(frozen, tables, client, part))

    def step(index: Array, so_far: PyTree) -> PyTree:
        def accumulate(part: Array, so_far: PyTree) -> PyTree:
            return fold.combine(so_far, evaluate(take(feed, (index, part))))

        return _loop(segment.micro_batches[index], feed.mask.shape[1], accumulate, so_far)

    return _loop(segment.steps, len(feed.mask), step, _zeros(evaluate, take(feed, (0, 0))))


def join_totals(frozen: Frozen, tables: Tables, fold: Fold, totals: tuple[PyTree, PyTree]) -> PyTree:
    return fold.combine(*totals)


def plain_views(frozen: Frozen, tables: Tables, shared: None, own: tuple[Client, Feed]) -> Tables:
    return {"hidden": observe(frozen, tables, *own).hidden}


def views_with_tokens(frozen: Frozen, tables: Tables, shared: None, own: tuple[Client, Feed]) -> Tables:
    return {table_name("hidden", True): observe(frozen, tables, *own, with_tokens=True).hidden}


def targets(frozen: Frozen, tables: Tables, objective: Objective, own: tuple[Client, Feed]) -> Tables:
    """What the teacher says of each image, without its label's tokens and, if there are any, with them."""
    client, feed = own
    return {
        table_name("targets", with_tokens): said
        for with_tokens in ([False] if client.label_tokens is None else [False, True])
        if (
            said := objective.teach(
                frozen.backbone, client.start, client.own, observe(frozen, tables, client, feed, with_tokens)
            )
        )
        is not None
    }


def _zeros(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, *arguments))


def _loop(count: Array, most: int, body: Callable[[Array, PyTree], PyTree], carry: PyTree) -> PyTree:
    """A scan whose length is traced, so that another number of steps compiles nothing and pads nothing."""
    return body(jnp.int32(0), carry) if most == 1 else jax.lax.fori_loop(0, count, body, carry)
