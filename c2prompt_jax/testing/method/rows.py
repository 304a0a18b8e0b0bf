"""Checks that a client reads no row of a `Rows` table that it is not sent, since traffic is counted by those."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.base.arrays import PyTree, where_rows
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.methods import PerPhase, Rows
from c2prompt_jax.methods.requests import Backend, Map, Minimise, Reply, Request, Sum
from c2prompt_jax.testing.method.findings import first_inequality, located
from c2prompt_jax.testing.method.probes import changed_part, probe, resolved
from c2prompt_jax.testing.method.toy_run import ToyRun, play
from c2prompt_jax.testing.method.watching import WatchedMethod


def check_rows(run: ToyRun) -> None:
    backend = run.engine.backend(Journal())
    for request, hook, number in run.asked:
        if not _has_rows(request.values(request.SHARED + request.BY_CLIENT)):
            continue
        memory = run.states[number + 1].clients
        for client in np.flatnonzero(request.who).tolist():
            alone = replace(request, who=np.arange(len(request.who)) == client)
            whole, as_sent = resolved(alone, memory), resolved(_sent_to(client, alone), memory)
            part = changed_part(whole, probe(backend, as_sent), probe(backend, whole))
            if part and (isinstance(request, Minimise) or _reaches_the_state(run, number, request.purpose, client)):
                raise C2PromptError(
                    f"In {request.purpose!r} of round {request.now.number}, {part} depends on rows that client "
                    f"{client} is not sent. In {located(hook)}, mark them in the `needed` of Rows, or do not read them."
                )


def _reaches_the_state(run: ToyRun, number: int, purpose: str, client: int) -> bool:
    """A client may compute a result for every row, if the server discards those of the rows that it did not send."""
    method: Any = _WithholdingRows(run.method, run.states[0].method, purpose=purpose, client=client)
    state = play(run.engine, replace(run.engine.server, method=method), run.states[number])
    return first_inequality(state, run.states[number + 1]) is not None


@dataclass(kw_only=True)
class _WithholdingRows(WatchedMethod):
    purpose: str
    client: int

    def ask(self, backend: Backend, request: Request, hook: Any) -> Reply:
        if request.purpose != self.purpose:
            return super().ask(backend, request, hook)
        as_sent = super().ask(backend, _sent_to(self.client, request), hook)
        if request.keep or not isinstance(request, Sum | Map):
            return as_sent
        is_client = np.arange(len(request.who)) == self.client
        whole = super().ask(backend, request, hook)
        return whole._replace(values=jax.device_get(where_rows(is_client, as_sent.values, whole.values)))


def _sent_to(client: int, request: Request) -> Request:
    """With zeros in the rows that the client does not need."""
    return replace(
        request, **jax.tree.map(partial(_as_sent, client), request.values(request.SHARED + request.BY_CLIENT))
    )


def _has_rows(tree: PyTree) -> bool:
    leaves = jax.tree.leaves(tree)
    return any(isinstance(leaf, Rows) or (isinstance(leaf, PerPhase) and _has_rows(leaf.value)) for leaf in leaves)


def _as_sent(client: int, leaf: Any) -> Any:
    if isinstance(leaf, PerPhase):
        return PerPhase(jax.tree.map(partial(_as_sent, client), leaf.value))
    if not isinstance(leaf, Rows):
        return leaf
    needed: Any = np.asarray(leaf.needed[client] if np.ndim(leaf.needed) == 2 else leaf.needed, bool)
    return Rows(where_rows(needed, leaf.table, jax.tree.map(np.zeros_like, leaf.table)), leaf.needed)
