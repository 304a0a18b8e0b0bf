"""The memory of clients. This wrapper of a backend is the only code that reads or writes it."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import PyTree, for_each, take
from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.inference.trained import TrainedModel
from c2prompt_jax.methods.interface import Method
from c2prompt_jax.methods.markers import AtClient, Drawn, Keep, Memory, PerPhase, Rows
from c2prompt_jax.methods.requests import Backend, Evaluate, Reply, Request, Send, Trained

Entries = dict[str, PyTree]  # By name, with the client axis first.


def initial_memory(method: Method) -> Entries:
    entries = method.initial_client_memory()
    if not isinstance(entries, dict):
        raise C2PromptError(f"{type(method).__name__}.initial_client_memory must give a dict from names to arrays.")
    # By way of JAX, so that an entry has the type that a result for it will have.
    return dict(for_each(method.federation.clients, jax.tree.map(lambda leaf: np.asarray(jnp.asarray(leaf)), entries)))


def personalised(predictor: PyTree, entries: Entries, client: int) -> PyTree:
    """The predictor with one client's values in the place of each `Memory`."""
    return jax.tree.map(
        lambda leaf: take(_entry(entries, leaf.name), client) if isinstance(leaf, Memory) else leaf, predictor
    )


def filled(model: TrainedModel, entries: Entries) -> TrainedModel:
    """A client's own model, with its memory."""
    if model.client is None:
        return model
    return model._replace(predictor=personalised(model.predictor, entries, model.client))


@dataclass
class WithMemory:
    """Replaces a request's markers by the arrays that they stand for, and stores what it asks to keep.

    A write replaces `entries` and leaves the old arrays alone, so an earlier state stays as it was.
    """

    backend: Backend
    entries: Entries

    def answer(self, request: Request) -> Reply:
        if isinstance(request, Evaluate):
            clients = np.flatnonzero(request.who).tolist() if request.personal is not None else []
            personal = {client: personalised(request.personal, self.entries, client) for client in clients}
            models = [filled(model, self.entries) for model in request.models]
            return self.backend.answer(replace(request, models=models, personal=personal))
        shared = jax.tree.map(self._shared_value, request.values(request.SHARED))
        by_client = jax.tree.map(lambda leaf: self._own_value(leaf, request.who), request.values(request.BY_CLIENT))
        if isinstance(request, Send):
            reply = Reply(by_client["own"], request.who)
        else:
            reply = self.backend.answer(replace(request, **shared, **by_client, keep=None))
        return reply._replace(values=self._keep(request.keep, reply.values, request.who)) if request.keep else reply

    def _shared_value(self, leaf: Any) -> PyTree:
        if isinstance(leaf, Memory):
            raise C2PromptError(f"Memory({leaf.name!r}) differs between clients, so give it in `own` or `params`.")
        if isinstance(leaf, Rows | PerPhase | AtClient):
            return jax.tree.map(self._shared_value, leaf.table if isinstance(leaf, Rows) else leaf.value)
        return leaf.draw() if isinstance(leaf, Drawn) else leaf

    def _own_value(self, leaf: Any, who: np.ndarray) -> PyTree:
        if isinstance(leaf, Memory):
            return _entry(self.entries, leaf.name)
        if isinstance(leaf, PerPhase | AtClient):
            return jax.tree.map(lambda inner: self._own_value(inner, who), leaf.value)
        if isinstance(leaf, Rows):
            return for_each(len(who), leaf.table)
        if not isinstance(leaf, Drawn):
            return leaf
        if leaf.positions is None:
            return for_each(len(who), leaf.draw())
        drawn = np.zeros((len(who), *leaf.shape), np.float32)
        for client in np.flatnonzero(who):
            drawn[client] = leaf.draw(leaf.positions[client])
        return drawn

    def _keep(self, keep: Keep, result: PyTree, who: np.ndarray) -> PyTree:
        """Returns what the clients send. As ever, those who take no part yield zeros and keep their params."""
        old, rows = _entry(self.entries, keep.name), np.flatnonzero(who)
        own = () if keep.own is None else (jax.tree.map(lambda leaf: self._own_value(leaf, who), keep.own),)
        # If nobody takes part, the first client gives the shapes.
        new, sent = jax.vmap(keep.update)(*take((old, result, *own), rows if len(rows) else slice(1)))
        if isinstance(result, Trained) and not isinstance(sent, Trained):
            raise C2PromptError(
                f"The update of Keep({keep.name!r}) must give the new entry and a Trained, such as "
                "trained._replace(tally=None)."
            )
        had, given = (jax.tree.map(lambda leaf: list(leaf.shape[1:]), tree) for tree in (old, new))
        if str(had) != str(given):
            raise C2PromptError(
                f"The entry {keep.name!r} of a client's memory has the shapes {had}, but is given {given}. "
                "Have initial_client_memory give the shapes that it will hold."
            )

        def written(before: np.ndarray, after: jax.Array) -> np.ndarray:
            whole = np.array(before)
            whole[rows] = np.asarray(after)[: len(rows)]
            return whole

        def as_sent(path: Any, leaf: jax.Array) -> np.ndarray:
            shape = (len(who), *leaf.shape[1:])
            return written(
                untouched[path] if np.shape(untouched.get(path, ())) == shape else np.zeros(shape, leaf.dtype), leaf
            )

        untouched = dict(jax.tree.leaves_with_path(result._replace(tally=None))) if isinstance(result, Trained) else {}
        self.entries = self.entries | {keep.name: jax.tree.map(written, old, new)}
        return jax.tree.map_with_path(as_sent, sent)


class MemoryAtSites(WithMemory):
    """Leaves a request as it is, for real sites to complete."""

    def answer(self, request: Request) -> Reply:
        return self.backend.answer(request)


def _entry(entries: Entries, name: str) -> PyTree:
    if entries is None:
        raise C2PromptError("This state lacks the clients' memory. Change a state with state._replace(method=...).")
    if not entries:
        raise C2PromptError(f"Clients have no memory. Declare the entry {name!r} in initial_client_memory.")
    if name not in entries:
        raise unknown("entry of a client's memory", name, entries)
    return entries[name]
