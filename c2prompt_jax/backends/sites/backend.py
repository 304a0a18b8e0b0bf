"""Answers requests by sending each site its part. A site that fails is left out of the rest of the round."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.sites import replies, sums
from c2prompt_jax.backends.sites.counts import Hits, Scorer, tasks_of
from c2prompt_jax.backends.sites.declared_data import DeclaredData
from c2prompt_jax.backends.sites.directory import Directory
from c2prompt_jax.backends.sites.encoding import encode
from c2prompt_jax.backends.sites.link import Failure, Kind, Payload
from c2prompt_jax.backends.sites.orders import Order, Orders
from c2prompt_jax.backends.sites.parts import Checksums, Part
from c2prompt_jax.backends.sites.replies import BadReplyError
from c2prompt_jax.backends.sites.versions import Versions
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.methods.requests import Evaluate, Minimise, Reply, Request

_NOT_CONNECTED = "it is not connected"


@dataclass
class Attendance:
    """Of one round, or of one test."""

    absent: dict[int, str] = field(default_factory=dict)  # The reason, by site.
    bytes_up: int = 0  # Of the arrays in the messages.
    bytes_down: int = 0


@dataclass
class _Dispatch:
    """One message to a site, and what holds there once it has been answered."""

    site: int
    payload: Payload
    digests: set[str]


@dataclass
class SitesBackend:
    directory: Directory
    data: DeclaredData
    orders: Orders
    versions: Versions
    tests: bool  # `evaluation.test`
    journal: Journal = field(default_factory=Journal)
    attendance: Attendance = field(default_factory=Attendance)

    def __post_init__(self) -> None:
        # By phase and site, the digests of the values that it has filed.
        self._filed: defaultdict[tuple[int, int], frozenset[str]] = defaultdict(frozenset)

    def answer(self, request: Request) -> Reply:
        if isinstance(request, Evaluate):
            return self._test(request)
        started, order = time.monotonic(), self.orders.of(request)
        self.journal.on_progress(request.purpose, 0)
        dispatches = self._dispatches(order.request, np.flatnonzero(request.who).tolist(), order.options)
        if order.is_secure:
            values = self._secure_sum(request, order, dispatches)
        else:
            values = replies.collect(request, order.blank, self._answers(order, dispatches))
        self.journal.spent(request.purpose, time.monotonic() - started)
        return Reply(values, self._present(request.who))

    def _test(self, request: Evaluate) -> Reply:
        dispatches, hits = self._dispatches(request, list(range(len(self.data.site_names))), {}), {}
        for dispatch, reply in self._exchange("test", request, dispatches):
            tasks = tasks_of(self.data.assignments[self.data.site_names[dispatch.site]])
            try:
                replies.require_sound(reply.arrays, list(Hits.blank(tasks, self.data.timeline)))
                hits[dispatch.site] = Hits(*reply.arrays)
                self._accept(request, dispatch)
            except BadReplyError as error:
                self._lose(request, dispatch.site, str(error))
        return Reply(Scorer(request, self.data, hits, self.tests).evaluation(), self._present(request.who))

    def _answers(self, order: Order, dispatches: dict[int, _Dispatch]) -> Iterator[tuple[int, PyTree]]:
        request = order.request
        for done, (dispatch, reply) in enumerate(self._exchange("work", request, dispatches), 1):
            classes = self.orders.federation.task_classes[request.now.task_ids[dispatch.site]]
            try:
                replies.require_sound(reply.arrays, replies.pack(order.like, classes))
                losses = _losses(reply)
            except BadReplyError as error:
                self._lose(request, dispatch.site, str(error))
                continue
            if losses and isinstance(request, Minimise):
                self.journal.log(request, dispatch.site, losses)
            self._accept(request, dispatch)
            self.journal.on_progress(request.purpose, done / len(dispatches))
            yield dispatch.site, replies.unpack(reply.arrays, order.like, classes)

    def _secure_sum(self, request: Request, order: Order, dispatches: dict[int, _Dispatch]) -> PyTree:
        if not dispatches:
            return order.blank
        shares = self.orders.shares(replace(request, who=self._present(request.who)))
        like = sums.terms_of(request, order.like, next(iter(shares.values())))
        for dispatch in dispatches.values():
            dispatch.payload.text["share"] = shares[dispatch.site]
        payloads = {node: each.payload for node, each in dispatches.items()}
        total = self.directory.link.add_securely(payloads, len(sums.as_vector(like)))
        for node, dispatch in dispatches.items():
            if node in total.failures:
                self._lose(request, dispatch.site, total.failures[node].reason)
                del shares[dispatch.site]
            else:
                self._accept(request, dispatch)
        self.attendance.bytes_up += total.bytes_up
        if total.values is None:
            return order.blank
        return sums.reply_from(request, order.blank, sums.from_vector(total.values, like), shares)

    def _dispatches(self, request: Request, sites: list[int], options: dict[str, Any]) -> dict[int, _Dispatch]:
        """By node, for those of `sites` that have not failed in this round."""
        dispatches, checksums = {}, Checksums()
        for site in sites:
            if (node := self.directory.nodes.get(self.data.site_names[site])) is None:
                self.attendance.absent.setdefault(site, _NOT_CONNECTED)
            if node is None or site in self.attendance.absent:
                continue
            part = Part(site, self.orders.names, self._filed[request.now.phase, site], checksums)
            text, arrays = encode(part.of(request), self.orders.names)
            text |= {"terms": self.directory.terms, "briefing": self.data.briefing(site), **options}
            if site < self.data.plan.clients:
                text["memory"] = self.versions.instructions(site)
            dispatches[node] = _Dispatch(site, Payload(text, arrays), part.digests)
            self.attendance.bytes_down += dispatches[node].payload.array_bytes
        return dispatches

    def _exchange(
        self, kind: Kind, request: Request, dispatches: dict[int, _Dispatch]
    ) -> Iterator[tuple[_Dispatch, Payload]]:
        payloads = {node: each.payload for node, each in dispatches.items()}
        for node, reply in self.directory.link.exchange(kind, payloads):
            if isinstance(reply, Failure):
                self._lose(request, dispatches[node].site, reply.reason)
            else:
                self.attendance.bytes_up += reply.array_bytes
                yield dispatches[node], reply

    def _accept(self, request: Request, dispatch: _Dispatch) -> None:
        self._filed[request.now.phase, dispatch.site] = frozenset(dispatch.digests)
        if request.keep:
            self.versions.adopt(dispatch.site, dispatch.payload.text["memory"])

    def _lose(self, request: Request, site: int, reason: str) -> None:
        self.attendance.absent[site] = reason
        self._filed.pop((request.now.phase, site), None)

    def _present(self, who: np.ndarray) -> np.ndarray:
        return np.asarray(who & ~np.isin(np.arange(len(who)), list(self.attendance.absent)))


def _losses(reply: Payload) -> dict[str, np.ndarray]:
    """By name and step."""
    try:
        losses = {name: np.array(values, float) for name, values in reply.text.get("losses", {}).items()}
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise BadReplyError("its losses cannot be read") from None
    steps = max((values.size for values in losses.values()), default=0)
    replies.require_sound(list(losses.values()), [np.zeros(max(1, steps))] * len(losses))
    return losses
