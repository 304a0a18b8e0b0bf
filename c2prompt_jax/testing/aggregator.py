"""Checks an aggregation rule in seconds, on made-up uploads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation.interface import (
    Aggregator,
    ClientModel,
    OnClient,
    Rule,
    Uploads,
    apply,
    as_rule,
    initial_state,
)
from c2prompt_jax.base.arrays import Array, PyTree, einsum, take, where_rows
from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.methods.objective import Batch

_BLOCKS, _COMPONENTS, _TOKENS, _WIDTH, _CLASSES, _LABELS = 2, 3, 4, 6, 9, 7
_SHARED_FIELDS = ("round", "class_statistics")


def example_uploads(clients: int = 5, seed: int = 0) -> Uploads:
    """Small random uploads, with the fields and layout of `c2prompt`'s. Every client is active.

    >>> example_uploads(clients=5).prompts["P"].shape
    (5, 2, 3, 4, 6)
    """
    random, slot = random_for(seed, "example uploads"), (clients, _BLOCKS, _COMPONENTS)

    def normal(*shape: int) -> Array:
        return jnp.asarray(random.normal(size=shape), jnp.float32)

    previous = {"K": normal(*slot, _WIDTH), "A": normal(*slot, _WIDTH), "P": normal(*slot, _TOKENS, _WIDTH)}
    held = random.uniform(size=(clients, _CLASSES)).argsort(1) < _LABELS
    heads = {"weight": normal(clients, _LABELS, _WIDTH), "bias": normal(clients, _LABELS)}
    counts = jnp.asarray(random.randint(1, 20, held.shape) * held)
    return Uploads(
        prompts=jax.tree.map(lambda leaf: leaf + 0.3 * normal(*leaf.shape), previous),
        previous=previous,
        histograms=jnp.tanh(normal(*slot, _CLASSES)) * counts[:, None, None],
        class_counts=counts,
        active=jnp.ones(clients, bool),
        task_ids=jnp.arange(clients),
        round=jnp.asarray(0),
        heads=jax.tree.map(lambda leaf: leaf + 0.3 * normal(*leaf.shape), heads),
        previous_heads=heads,
        losses=jnp.exp(normal(clients)),
        class_statistics=Moments(normal(_CLASSES, _WIDTH), jnp.exp(normal(_CLASSES, _WIDTH)), counts.sum(0) * 1.0),
    )


def check_aggregator(
    rule: Aggregator, *, equivariant: bool = False, rounds: int = 15, uploads: Uploads | None = None
) -> None:
    """Raises a `C2PromptError` that says what to fix, if a rule would fail in a run or give a wrong one.

    It checks shapes, dtypes, jit and finiteness over `rounds` rounds, with all clients, one client, an inactive client
    and a client without data, and that nothing of an inactive client reaches the others or the rule's state.
    Requests and penalties run on a made-up model.

    Args:
        equivariant: Also check that the clients' order does not matter. A rule that draws noise cannot pass this.
        uploads: Of at least two clients, for a rule that needs another layout than `example_uploads` has.

    >>> import c2prompt_jax as c2
    >>> check_aggregator(c2.aggregation.median(), equivariant=True)
    """
    rule, uploads = as_rule(rule), jax.tree.map(jnp.asarray, uploads or example_uploads())
    if len(uploads.active) < 2:
        raise C2PromptError("check_aggregator needs uploads of at least two clients.")
    uploads = uploads._replace(active=jnp.ones_like(uploads.active), statistics=_answers(rule, uploads))
    play = partial(_play, rule, jax.jit(partial(apply, rule)), rounds)
    _check_dtypes(rule, uploads)
    everyone = play(uploads, "all clients")
    play(_of_clients(uploads, lambda tree: take(tree, slice(1))), "one client", "Do not assume a number of clients.")
    others = jnp.arange(len(uploads.active)) != 1
    play(uploads._replace(active=~others), "one active client among inactive ones")
    play(_without_data(uploads, others), "a client without data", "Guard any division by its counts or its histograms.")
    _check_no_leak(play, uploads, others)
    if equivariant:
        order = np.roll(np.arange(len(uploads.active)), 1)[::-1]
        shuffled = play(_of_clients(uploads, lambda tree: take(tree, order)), "the clients in another order")
        if not _close([take(sent, order) for sent, _ in everyone], [sent for sent, _ in shuffled]):
            raise C2PromptError(
                "The rule's result depends on the order of the clients. Do not single out a client by its position, "
                "and do not break ties by it."
            )


@contextmanager
def _attempt(case: str, advice: str) -> Iterator[None]:
    try:
        yield
    except C2PromptError as error:
        raise C2PromptError(f"With {case}: {error} {advice}".strip()) from error
    except Exception as error:
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            advice = "A rule is jitted: use jax.numpy, and jnp.where in the place of `if` or a boolean index."
        raise C2PromptError(
            f"With {case}, the rule raised {type(error).__name__}: {first_line(error)} {advice}".strip()
        ) from error


def _play(
    rule: Rule, step: Any, count: int, uploads: Uploads, case: str, advice: str = ""
) -> list[tuple[PyTree, PyTree]]:
    """For each round, the active clients' prompts and heads, and the state."""
    rounds = []
    uploads = uploads if rule.reads_histograms else uploads._replace(histograms=None)
    with _attempt(case, advice):
        state = initial_state(rule, uploads)
        for number in range(count):
            result, state, _ = step(uploads._replace(round=jnp.asarray(number)), state, jax.random.key(number))
            rounds.append((take(jax.device_get((result.prompts, result.heads)), np.asarray(uploads.active)), state))
            for what, tree in zip(("result", "state"), rounds[-1], strict=True):
                if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
                    remedy = "Look for a division by zero, or the logarithm or root of one."
                    raise C2PromptError(f"the rule's {what} is not finite in round {number}. {remedy}")
    return rounds


def _check_dtypes(rule: Rule, uploads: Uploads) -> None:
    with _attempt("all clients", ""):
        state = initial_state(rule, uploads)
        if any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in jax.tree.leaves(state)):
            raise C2PromptError("the rule's state holds a random key, which cannot be saved. Use update's own key.")
        jax.eval_shape(partial(apply, rule), uploads, state, jax.random.key(0))
        result = jax.eval_shape(lambda *given: rule.update(*given)[0], uploads, state, jax.random.key(0))
    found, wanted = (
        [leaf.dtype.name for leaf in jax.tree.leaves(tree.prompts if isinstance(tree, Uploads) else tree)]
        for tree in (result, uploads)
    )
    if found != wanted:
        raise C2PromptError(f"The rule returns the dtypes {found}, but was given {wanted}. Cast back with astype.")


def _check_no_leak(play: Any, uploads: Uploads, active: Array) -> None:
    uploads = uploads._replace(active=active)
    expected = play(uploads, "an inactive client")
    for name, value in uploads._asdict().items():
        if name not in (*_SHARED_FIELDS, "active", "task_ids") and jax.tree.leaves(value):
            altered = where_rows(active, value, jax.tree.map(lambda leaf: 7 - 3 * leaf * (leaf < 0) + 2 * leaf, value))
            if not _close(play(uploads._replace(**{name: altered}), "an inactive client"), expected):
                raise C2PromptError(
                    f"An inactive client's uploads.{name} reaches the active clients or the rule's state. Mask it with "
                    "uploads.active, or weigh by uploads.images, which is 0 for it."
                )


def _of_clients(uploads: Uploads, change: Any) -> Uploads:
    own = {name: value for name, value in uploads._asdict().items() if name not in _SHARED_FIELDS}
    return uploads._replace(**change(own))


def _without_data(uploads: Uploads, others: Array) -> Uploads:
    gathered = {name: getattr(uploads, name) for name in ("histograms", "class_counts", "losses", "statistics")}
    emptied = where_rows(others, gathered, jax.tree.map(jnp.zeros_like, gathered))
    return uploads._replace(prompts=where_rows(others, uploads.prompts, uploads.previous), **emptied)


def _close(first: PyTree, second: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.allclose(*pair, rtol=1e-4, atol=1e-5) for pair in pairs)


def _answers(rule: Rule, uploads: Uploads) -> dict[str, PyTree] | None:
    """Runs the requests and penalties on a model that is linear in the prompts."""
    example, random = example_uploads(), random_for(0, "example batch")
    is_linear = isinstance(uploads.heads, dict) and "weight" in uploads.heads
    labels, width = (uploads if is_linear else example).heads["weight"].shape[1:]

    def answer(prompts: PyTree, previous: PyTree, head: PyTree, query: Array, padding: float) -> PyTree:
        def forward(prompts: PyTree, batch: Batch, other_head: PyTree = None) -> Array:
            total = sum(jnp.sin(leaf).mean() for leaf in jax.tree.leaves(prompts))
            fixed = jnp.cos(jnp.arange(labels * width)).reshape(labels, width)
            return einsum("bd,yd->by", batch.query, fixed if other_head is None else other_head["weight"]) * total

        mask = jnp.arange(len(query)) < len(query) - 1
        query = jnp.where(mask[:, None], query, padding)
        pixels, hidden = jnp.zeros((len(query), 8, 8, 3)), query[:, None].repeat(5, axis=1)
        batch = Batch(pixels, hidden, query, jnp.arange(len(query)) % labels, mask, jnp.ones(labels, bool))
        classes = jnp.eye(labels, uploads.class_counts.shape[1])
        entries = {name: memory.init((prompts, head)) for name, memory in rule.memories.items()}
        model = ClientModel(prompts, previous, head, uploads.round, classes, forward, head, 0.5, entries, entries)
        for name, penalty in rule.penalties.items():
            if jnp.shape(penalty(model, batch)) not in ((), mask.shape):
                raise C2PromptError(f"the penalty {name!r} must be a scalar, or have one value for each image.")

        def slope(penalty: OnClient) -> PyTree:
            return jax.grad(lambda start: jnp.sum(penalty(replace(model, prompts=start), batch)))(previous)

        answers = {name: request(model, batch) for name, request in rule.requests.items()}
        return answers, {name: slope(penalty) for name, penalty in rule.penalties.items()}

    if not (rule.requests or rule.penalties):
        return uploads.statistics
    queries = jnp.asarray(random.normal(size=(len(uploads.active), 4, width)), jnp.float32)
    ask = partial(
        jax.jit(jax.vmap(answer, (0, 0, 0, 0, None))), uploads.prompts, uploads.previous, uploads.heads, queries
    )
    with _attempt("a made-up model and batch", ""):
        (answers, slopes), (with_other_padding, _) = ask(0.0), ask(3.0)
    for name in slopes:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes[name])):
            raise C2PromptError(
                f"The gradient of the penalty {name!r} is not finite at a round's first step, where the prompts equal "
                "the previous ones. Square a norm, or add a little under its root."
            )
    for name in answers:
        if not _close(answers[name], with_other_padding[name]):
            raise C2PromptError(
                f"The request {name!r} counts a batch's padding, or is not finite. Weigh by batch.mask."
            )
    return dict(answers)
