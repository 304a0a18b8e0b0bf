"""Rules made of rules."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation.built_in import built_in
from c2prompt_jax.aggregation.interface import (
    Aggregator,
    ClientMemory,
    ClientModel,
    Diagnostics,
    OnClient,
    Rule,
    Uploads,
    apply,
    as_rule,
    initial_state,
)
from c2prompt_jax.base.arrays import Array, PyTree, where_rows
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import Probability

Step = tuple[Uploads, PyTree, Diagnostics]


@built_in
def chain(*rules: Aggregator) -> Rule:
    """Each rule sees the prompts that the one before returned.

    >>> from c2prompt_jax.aggregation import clip, fedavg, quantise
    >>> chain(clip(1.0), quantise(4), fedavg()).bits(0)
    4
    """
    links = [as_rule(rule) for rule in rules]
    # What comes after the first of the server's rules can no longer shrink an upload.
    leading = links[: len(list(takewhile(lambda link: link.on_client, links))) + 1]

    def update(uploads: Uploads, states: list[PyTree], key: Array) -> Step:
        next_states, diagnostics = [], []
        for index, (link, state) in enumerate(zip(links, states, strict=True)):
            uploads, state, said = apply(link, uploads, state, jax.random.fold_in(key, index))
            next_states.append(state)
            diagnostics.append(said if index == len(links) - 1 else _without_weights(said))
        return uploads, next_states, _merged(diagnostics)

    return _joined(links, update, bits=lambda number: min((link.bits(number) for link in leading), default=32))


@built_in
def blend(rule: Aggregator, own: Probability | Callable[[Array], Array] = 0.5) -> Rule:
    """A client keeps the share `own` of its upload, and takes the rest from `rule`. `own` may be an Optax schedule."""
    inner = as_rule(rule)

    def update(uploads: Uploads, state: PyTree, key: Array) -> Step:
        result, state, diagnostics = apply(inner, uploads, state, key)
        share = own(uploads.round) if callable(own) else own
        prompts = jax.tree.map(lambda mine, ruled: share * mine + (1 - share) * ruled, uploads.prompts, result.prompts)
        return result._replace(prompts=prompts), state, _without_weights(diagnostics)

    # The server blends with the upload itself, so that must arrive whole.
    return replace(inner, update=update, on_client=False, bits=lambda number: 32)


@built_in
def schedule(rules: Mapping[int, Aggregator]) -> Rule:
    """Each rule applies from the round that is its key until the next key, and keeps its state in between.

    >>> from c2prompt_jax.aggregation import class_aware, keep_own
    >>> late = schedule({0: keep_own(), 3: class_aware()})
    """
    if not isinstance(rules, Mapping) or not all(isinstance(first, int) for first in rules) or min(rules, default=1):
        raise C2PromptError("schedule takes a dict from first rounds to rules, starting at 0: {0: one, 3: another}.")
    firsts = sorted(rules)

    def is_due(index: int, number: Array) -> Array:
        return jnp.searchsorted(jnp.array(firsts), number, side="right") == index + 1

    def while_due(index: int, penalty: OnClient) -> OnClient:
        def gated(model: ClientModel, batch: Any) -> Array:
            return jnp.where(is_due(index, model.round), penalty(model, batch), 0)

        return gated

    def gated_link(index: int, link: Rule) -> Rule:
        def kept_while_due(memory: ClientMemory) -> ClientMemory:
            return replace(
                memory, is_due=lambda number: bisect_right(firsts, number) == index + 1 and memory.is_due(number)
            )

        penalties = {name: while_due(index, penalty) for name, penalty in link.penalties.items()}
        memories = {name: kept_while_due(memory) for name, memory in link.memories.items()}
        return replace(link, penalties=penalties, memories=memories)

    links = [gated_link(index, as_rule(rules[first])) for index, first in enumerate(firsts)]

    def update(uploads: Uploads, states: list[PyTree], key: Array) -> Step:
        chosen, next_states, diagnostics = (uploads.prompts, uploads.heads), [], []
        for index, (link, state) in enumerate(zip(links, states, strict=True)):
            due = is_due(index, uploads.round)
            result, next_state, said = apply(link, uploads, state, key)
            chosen, state = where_rows(due, ((result.prompts, result.heads), next_state), (chosen, state))
            next_states.append(state)
            diagnostics.append({name: jnp.where(due, value, jnp.nan) for name, value in _without_weights(said).items()})
        return uploads._replace(prompts=chosen[0], heads=chosen[1]), next_states, _merged(diagnostics)

    return _joined(links, update, bits=lambda number: links[bisect_right(firsts, number) - 1].bits(number))


@built_in
def with_heads(rule: Aggregator) -> Rule:
    """Applies a rule to heads and prompts as one pytree. That needs all clients' tasks to have the same classes."""
    inner = as_rule(rule)

    def widened(uploads: Uploads) -> Uploads:
        previous = uploads.previous, uploads.previous_heads
        return uploads._replace(prompts=(uploads.prompts, uploads.heads), previous=previous)

    def update(uploads: Uploads, state: PyTree, key: Array) -> Step:
        result, state, diagnostics = apply(inner, widened(uploads), state, key)
        return uploads._replace(prompts=result.prompts[0], heads=result.prompts[1]), state, diagnostics

    return replace(inner, init=lambda uploads: inner.init(widened(uploads)), update=update)


def _joined(links: list[Rule], update: Callable[..., Step], bits: Callable[[int], int]) -> Rule:
    requests: dict[str, OnClient] = {}
    for name, request in (item for link in links for item in link.requests.items()):
        if requests.setdefault(name, request) is not request:
            raise C2PromptError(f"Two rules ask clients for different things under the name {name!r}. Rename one.")
    memories: dict[str, ClientMemory] = {}
    for name, memory in (item for link in links for item in link.memories.items()):
        memories[name] = _due_with_either(memories[name], memory) if name in memories else memory
    return Rule(
        lambda uploads: [initial_state(link, uploads) for link in links],
        update,
        requests=requests,
        penalties=_merged(link.penalties for link in links),
        reads_histograms=any(link.reads_histograms for link in links),
        on_client=all(link.on_client for link in links),
        bits=bits,
        needs_one_model=any(link.needs_one_model for link in links),
        compares_uploads=any(link.compares_uploads for link in links),
        memories=memories,
    )


def _due_with_either(first: ClientMemory, second: ClientMemory) -> ClientMemory:
    return replace(first, is_due=lambda number: first.is_due(number) or second.is_due(number))


def _merged(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """A name that an earlier rule has used gets the later rule's position as a suffix."""
    merged: dict[str, Any] = {}
    for index, part in enumerate(parts):
        merged |= {f"{name}_{index}" if name in merged else name: value for name, value in part.items()}
    return merged


def _without_weights(diagnostics: Diagnostics) -> Diagnostics:
    """An inner rule's mixing weights do not describe the combined rule, so they are not reported."""
    return {name: value for name, value in diagnostics.items() if name != "weights"}
