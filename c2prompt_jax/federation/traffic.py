"""Measures the bytes that a real federation would send, from requests and replies."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from c2prompt_jax.aggregation import Rule
from c2prompt_jax.aggregation.interface import prompts_and_head
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.methods.markers import AtClient, Drawn, Memory, PerPhase, Rows, Symmetric, is_marked_result
from c2prompt_jax.methods.requests import Backend, Mapped, Minimise, Pool, Reply, Request, Send, Trained, is_training

_RANGE_BYTES = 8  # The least and the largest value of a quantised array.


@dataclass(frozen=True)
class Metered:
    """Counts what goes to every client that is asked, and what comes from those that answer."""

    backend: Backend
    journal: Journal
    rule: Rule
    newcomers: np.ndarray  # [K] the clients that have not been reached before in this phase

    def answer(self, request: Request) -> Reply:
        reply, sent = self.backend.answer(request), set[int]()
        self.journal.bytes_down += self._bytes_down(request.values(request.SHARED), request.who, 0, sent)
        by_client = request.values(request.BY_CLIENT), request.keep and request.keep.own
        self.journal.bytes_down += self._bytes_down(by_client, request.who, 1, sent)
        if isinstance(reply.values, Mapped):
            images = int(np.asarray(reply.values.mask)[reply.answered].sum())
            self.journal.bytes_up += images * _size(reply.values.values, 2)
        elif not isinstance(request, Send):
            each = self._result_bytes(request, reply.values) + _size((reply.statistics, reply.exchanged), 1)
            self.journal.bytes_down += int(request.who.sum()) * _size(reply.exchanged, 1)
            self.journal.bytes_up += int(reply.answered.sum()) * each
        return reply

    def _bytes_down(self, tree: PyTree, who: np.ndarray, client_axes: int, sent: set[int]) -> int:
        """To all clients together. `sent` has the arrays that were counted, so that one given twice counts once."""

        def unsent(tree: PyTree) -> list[Any]:
            leaves = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if id(leaf) not in sent}
            sent.update(leaves)
            return list(leaves.values())

        total = 0
        for leaf in unsent(tree):
            if isinstance(leaf, PerPhase):
                total += self._bytes_down(leaf.value, who & self.newcomers, client_axes, sent)
            elif isinstance(leaf, Rows):
                needed = np.broadcast_to(leaf.needed, (len(who), np.shape(leaf.needed)[-1]))
                total += int(needed[who].sum()) * _size(unsent(leaf.table), 1)
            elif not isinstance(leaf, Memory | AtClient | Drawn):
                total += int(who.sum()) * _size(leaf, client_axes)
        return total

    def _result_bytes(self, request: Request, result: PyTree) -> int:
        """Of one client's result. Its mean loss is not counted."""
        classes = request.now.class_counts.shape[1]
        if not (isinstance(request, Minimise) and isinstance(result, Trained)):
            return _size(result, 0 if isinstance(request, Pool) else 1, classes)
        total = _size(result.params, "params" not in request.summed_fields)
        if self.rule.reads_histograms or not request.objective.tallies_histograms:
            total += _size(result.tally, "tally" not in request.summed_fields, classes)
        if is_training(request) and (bits := self.rule.bits(request.now.number)) < 32:
            prompts = jax.tree.leaves(prompts_and_head(result.params)[0])
            total += sum(math.ceil(leaf[0].size * bits / 8) + _RANGE_BYTES for leaf in prompts) - _size(prompts, 1)
        return total


def _size(tree: PyTree, leading_axes: int, classes: int = 0) -> int:
    """The bytes of one entry along the leading axes. A 64-bit value is sent in 32."""
    total = 0
    for node in jax.tree.leaves(tree, is_leaf=is_marked_result):
        if isinstance(node, Symmetric):
            width = node.value.shape[-1]
            total += _size(node.value, leading_axes) * (width + 1) // (2 * width)
        elif is_marked_result(node):
            total += classes * _size(node.value, leading_axes + 1)
        else:
            total += math.prod(np.shape(node)[leading_axes:]) * jax.numpy.result_type(node).itemsize
    return total
