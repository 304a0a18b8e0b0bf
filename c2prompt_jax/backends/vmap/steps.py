"""One client's work, as pure functions. `mesh.over_clients` maps them over clients.

Each takes `(frozen, tables, shared, own)`: the backbone, the images and kept results on its device, what all clients
share, and what is this client's own.
"""

from collections.abc import Callable
from dataclasses import field
from functools import partial

import jax
import jax.numpy as jnp
import optax

from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.vmap.inputs import (
    Client,
    Feed,
    Segment,
    Tables,
    drop_patches,
    ignoring_padding,
    look_up,
    observe,
    observe_either,
    table_name,
)
from c2prompt_jax.base.arrays import STATIC, Array, PyTree, pytree, take, where_rows
from c2prompt_jax.base.settings import TrainSettings
from c2prompt_jax.inference.forward import Frozen
from c2prompt_jax.methods.objective import Batch, Objective, mean_weights
from c2prompt_jax.methods.recipe import Optimizer
from c2prompt_jax.methods.requests import InputVariant, Minimise, is_training


@pytree
class Descent:
    objective: Objective
    learning_rate: Array | float
    phase_span: tuple[float, float]
    variant: InputVariant | None
    optimizer: Optimizer = field(metadata=STATIC)
    unmasked_tally: tuple[bool, ...] = field(default=(), metadata=STATIC)  # Its leaves that would count padding.
    patch_dropout: float = field(default=0.0, metadata=STATIC)
    pads_to_variant: bool = field(default=False, metadata=STATIC)

    @classmethod
    def of(cls, request: Minimise, train: TrainSettings, pads_to_variant: bool = False) -> "Descent":
        recipe = request.recipe
        return cls(
            request.objective,
            recipe.learning_rate,
            request.phase_span,
            request.variant,
            recipe.optimizer,
            patch_dropout=train.patch_dropout if is_training(request) else 0.0,
            pads_to_variant=pads_to_variant,
        )

    def transformation(self, client: Client) -> optax.GradientTransformationExtraArgs:
        start, end = self.phase_span
        built = self.optimizer.build(self.learning_rate, lambda step: start + (end - start) * step / client.step_count)
        return optax.with_extra_args_support(built)


@pytree
class Fold:
    function: Callable[..., PyTree]
    combine: Callable[[PyTree, PyTree], PyTree] | None = field(default=None, metadata=STATIC)  # None adds.
    unmasked: tuple[bool, ...] = field(default=(), metadata=STATIC)  # The leaves of a sum that would count padding.

    def join(self, first: tuple[Array, PyTree], second: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        """Each is whether it covers any image, and a total. One that covers none has no say."""
        joined = where_rows(first[0], (self.combine or add)(first[1], second[1]), second[1])
        return first[0] | second[0], where_rows(second[0], joined, first[1])


def add(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, first, second)


def gradient(
    frozen: Frozen,
    tables: Tables,
    descent: Descent,
    client: Client,
    params: PyTree,
    feed: Feed,
    weights: dict[str, Array],
    on_variant: bool | Array,
    step: Array | int = 0,
    totals: dict[str, Array] | None = None,
) -> tuple[PyTree, tuple[dict[str, Array], PyTree]]:
    """One micro-batch's part of the gradient, of each term and of the tally.

    `totals` are the whole batch's terms, if the objective combines them and this is only a part of the batch.
    """
    objective = descent.objective
    backbone, batch = _student_inputs(frozen, tables, descent, client, feed, on_variant, step)

    def loss(params: PyTree) -> tuple[Array, tuple[dict[str, Array], PyTree]]:
        terms, tally = objective.terms(backbone, params, client.own, batch)
        weighted = {name: (weights.get(name, weights["mean"]) * term).sum() for name, term in terms.items()}
        whole = (
            weighted if totals is None else {n: totals[n] + t - jax.lax.stop_gradient(t) for n, t in weighted.items()}
        )
        return jnp.stack(list((objective.combine(client.own, whole) or whole).values())).sum(), (weighted, tally)

    gradients, (terms, tally) = jax.grad(loss, has_aux=True)(params)

    def tally_of(examples: Array) -> PyTree:
        return objective.terms(backbone, params, client.own, batch.only(examples))[1]

    tally = _less_padding(tally, descent.unmasked_tally, tally_of, ~feed.mask)
    tally = where_rows(feed.mask.any(), tally, jax.tree.map(jnp.zeros_like, tally))
    return gradients, (terms, tally)


def descend(frozen: Frozen, tables: Tables, shared: tuple[Descent, Segment], own: PyTree) -> PyTree:
    """Scans the optimiser over a segment. Returns (params, optimiser state), the losses by step, and the tally."""
    (descent, segment), (client, (params, optimiser_state), feed) = shared, own

    @jax.jit  # So that asking for its shapes does not trace it a second time.
    def part_gradient(params: PyTree, part: Feed, weights: dict[str, Array], index: Array, totals: PyTree) -> PyTree:
        step = segment.first_step + index
        either = partial(gradient, frozen, tables, descent, client, params, part, weights, step=step, totals=totals)
        if descent.variant is None:
            return either(False)
        if descent.pads_to_variant:
            return either(segment.on_variant[index])
        return jax.lax.cond(segment.on_variant[index], partial(either, True), partial(either, False))

    def weigh(batch: Feed) -> dict[str, Array]:
        labels, mask = batch.labels.ravel().clip(0), batch.mask.ravel()
        weights = {"mean": mean_weights(mask), **descent.objective.weights(client.own, labels, mask)}
        return {name: weight.reshape(batch.mask.shape) for name, weight in weights.items()}

    first = take(feed, 0)
    nothing = _zeros(part_gradient, params, take(first, 0), take(weigh(first), 0), jnp.int32(0), None)
    no_terms, no_tally = nothing[1]
    combine = partial(descent.objective.combine, client.own)

    def step(index: Array, carry: PyTree) -> PyTree:
        (params, optimiser_state), losses, tally = carry
        batch = take(feed, index)
        weights = weigh(batch)

        def over_parts(keep: Callable[[PyTree], PyTree], totals: PyTree) -> PyTree:
            def accumulate(part: Array, so_far: PyTree) -> PyTree:
                return add(so_far, keep(part_gradient(params, take(batch, part), take(weights, part), index, totals)))

            return _loop(segment.micro_batches[index], len(batch.mask), accumulate, keep(nothing))

        needs_totals = len(batch.mask) > 1 and combine(no_terms) is not None
        totals = over_parts(lambda found: found[1][0], None) if needs_totals else None
        gradients, (terms, tallied) = over_parts(lambda found: found, totals)
        terms = combine(terms) or terms
        updates, next_state = descent.transformation(client).update(
            gradients, optimiser_state, params, value=sum(terms.values())
        )
        stepped = descent.objective.after_step(optax.apply_updates(params, updates), client.own)
        # A client that has run out of batches keeps everything, Adam's count included.
        trained = where_rows(batch.mask.any(), (stepped, next_state), carry[0])
        return trained, {name: losses[name].at[index].set(terms[name]) for name in terms}, add(tally, tallied)

    no_losses = {name: jnp.zeros(len(feed.mask)) for name in combine(no_terms) or no_terms}
    return _loop(segment.steps, len(feed.mask), step, ((params, optimiser_state), no_losses, no_tally))


def start_optimiser(frozen: Frozen, tables: Tables, descent: Descent, client: Client) -> PyTree:
    return client.start, descent.transformation(client).init(client.start)


def total(frozen: Frozen, tables: Tables, shared: tuple[Fold, Segment], own: tuple[Client, Feed]) -> PyTree:
    """Folds a function over a segment's batches. Returns whether they had any image, and the total."""
    (fold, segment), (client, feed) = shared, own

    @jax.jit
    def evaluate(part: Feed) -> tuple[Array, PyTree]:
        return part.mask.any(), fold.function(frozen.backbone, client.own, observe(frozen, tables, client, part))

    def accumulate(at: tuple[Array, Array], so_far: PyTree) -> PyTree:
        return fold.join(so_far, evaluate(take(feed, at)))

    has_images, result = _over_batches(segment, feed, accumulate, _zeros(evaluate, take(feed, (0, 0))))
    examples = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[3:]), feed)
    padding = (~feed.mask & feed.mask.any(-1, keepdims=True)).ravel()  # A batch without any image was not added.
    return has_images, _less_padding(result, fold.unmasked, lambda at: evaluate(take(examples, at))[1], padding)


def join_totals(frozen: Frozen, tables: Tables, fold: Fold, totals: tuple[PyTree, PyTree]) -> PyTree:
    return fold.join(*totals)


def mapped(frozen: Frozen, tables: Tables, shared: tuple[Fold, Segment], own: tuple[Client, Feed]) -> PyTree:
    """A function's results for a segment's examples, [step, micro-batch, B, ...]."""
    (fold, segment), (client, feed) = shared, own

    @jax.jit
    def evaluate(part: Feed) -> PyTree:
        return fold.function(frozen.backbone, client.own, observe(frozen, tables, client, part))

    def store(at: tuple[Array, Array], so_far: PyTree) -> PyTree:
        return jax.tree.map(lambda table, new: table.at[at].set(new), so_far, evaluate(take(feed, at)))

    return _over_batches(segment, feed, store, _zeros(jax.vmap(jax.vmap(evaluate)), feed))


def hidden_views(frozen: Frozen, tables: Tables, variant: InputVariant | None, own: tuple[Client, Feed]) -> Tables:
    return {table_name("hidden", variant): observe(frozen, tables, *own, variant).hidden.astype(frozen.backbone.dtype)}


def views_and_queries(frozen: Frozen, tables: Tables, shared: None, own: tuple[Client, Feed]) -> Tables:
    batch = observe(frozen, tables, *own)
    return {"hidden": batch.hidden.astype(frozen.backbone.dtype), "query": batch.query}


def targets(frozen: Frozen, tables: Tables, descent: Descent, own: tuple[Client, Feed]) -> Tables:
    """What the teacher says of each image, plain and in any variant."""
    client, feed = own
    teach = partial(descent.objective.teach, frozen.backbone, client.start, client.own)
    said = {
        table_name("targets", variant): teach(observe(frozen, tables, client, feed, variant))
        for variant in dict.fromkeys([None, descent.variant])
    }
    return {name: table for name, table in said.items() if table is not None}


def _student_inputs(
    frozen: Frozen,
    tables: Tables,
    descent: Descent,
    client: Client,
    feed: Feed,
    on_variant: bool | Array,
    step: Array | int,
) -> tuple[Backbone, Batch]:
    """The batch has the teacher's targets, and lacks any dropped patches. A traced `on_variant` pads it."""
    variant, padding = descent.variant, None
    if isinstance(on_variant, bool) or variant is None:
        batch = observe(frozen, tables, client, feed, variant if on_variant else None, step)
    else:
        batch, padding = observe_either(frozen, tables, client, feed, variant, on_variant, step)
    if "targets" in tables:
        of_variant, plain = (look_up(tables[table_name("targets", each)], feed) for each in (variant, None))
        targets: Array | None = jnp.where(on_variant, of_variant, plain)
    else:
        teacher = ignoring_padding(frozen.backbone, batch, padding)
        targets = descent.objective.teach(teacher, client.start, client.own, batch)
    if descent.patch_dropout:
        batch = drop_patches(batch, frozen.backbone.architecture, descent.patch_dropout)
    return ignoring_padding(frozen.backbone, batch, padding), batch._replace(targets=targets)


def _less_padding(
    total: PyTree, unmasked: tuple[bool, ...], part_of: Callable[[Array], PyTree], padding: Array
) -> PyTree:
    """Takes out of a sum what the examples marked as `padding`, which are all alike, added to its `unmasked` leaves.

    One such example adds the difference between a batch of two of them and a batch of one.
    """
    if not any(unmasked):
        return total

    def corrected(leaf: Array, of_one: Array, of_two: Array, is_unmasked: bool) -> Array:
        if not is_unmasked or leaf.dtype == bool:
            return leaf
        return leaf - (padding.sum() * jnp.nan_to_num(of_two - of_one, posinf=0, neginf=0)).astype(leaf.dtype)

    parts = (part_of(padding.argmax().repeat(count)) for count in (1, 2))
    return jax.tree.map(corrected, total, *parts, jax.tree.unflatten(jax.tree.structure(total), unmasked))


def _zeros(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, *arguments))


def _over_batches(segment: Segment, feed: Feed, body: Callable[..., PyTree], carry: PyTree) -> PyTree:
    """Loops `body((step, micro-batch), carry)`."""

    def step(index: Array, carry: PyTree) -> PyTree:
        parts = segment.micro_batches[index]
        return _loop(parts, feed.mask.shape[1], lambda part, carry: body((index, part), carry), carry)

    return _loop(segment.steps, len(feed.mask), step, carry)


def _loop(count: Array, most: int, body: Callable[[Array, PyTree], PyTree], carry: PyTree) -> PyTree:
    """A scan whose length is traced, so that another number of steps compiles nothing and pads nothing."""
    return body(jnp.int32(0), carry) if most == 1 else jax.lax.fori_loop(0, count, body, carry)
