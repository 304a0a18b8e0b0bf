"""Simulated faults of a round: clients that drop out, that scale their updates, or that send NaN."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.settings import FederationSettings
from c2prompt_jax.methods.requests import Backend, Minimise, Pool, Reply, Request, Trained, is_training


@dataclass
class WithFaults:
    """A client that drops out does its work, but is not among those that answered.

    Attributes:
        left_out: Boolean [K], the clients that the backend lost, and those whose updates were not finite and were kept
            out of a running mean.
    """

    backend: Backend
    settings: FederationSettings
    delivering: np.ndarray  # [K]

    def __post_init__(self) -> None:
        self.left_out = np.zeros(len(self.delivering), bool)
        self._scales = np.ones(len(self.delivering))
        self._scales[list(self.settings.scaled_clients)] = self.settings.update_scale
        self._scales[list(self.settings.broken_clients)] = np.nan

    def answer(self, request: Request) -> Reply:
        scales = self._scales if is_training(request) else np.ones_like(self._scales)
        if isinstance(request, Minimise) and request.update_weights is not None:
            arriving = self.delivering & np.isfinite(scales)
            self.left_out |= request.who & self.delivering & ~arriving
            weights = np.where(arriving, request.update_weights * scales, 0)
            reply = self._ask(replace(request, update_weights=weights))
            return reply._replace(answered=reply.answered & arriving)
        if isinstance(request, Pool):  # The server could not take a lost part out of the total again.
            request = replace(request, who=request.who & self.delivering)
        reply = self._ask(request)
        faulty = {client: scales[client] for client in np.flatnonzero((scales != 1) & request.who).tolist()}
        if faulty and isinstance(request, Minimise) and isinstance(trained := reply.values, Trained):
            reply = reply._replace(values=trained._replace(params=_scaled(trained.params, request.params, faulty)))
        return reply._replace(answered=reply.answered & self.delivering)

    def _ask(self, request: Request) -> Reply:
        reply = self.backend.answer(request)
        self.left_out |= request.who & ~reply.answered
        return reply


def _scaled(trained: PyTree, start: PyTree, scales: dict[int, float]) -> PyTree:
    """A value that started in the client's memory has no starting point here, and is scaled whole."""
    starts = {path: leaf for path, leaf in jax.tree.leaves_with_path(start) if isinstance(leaf, np.ndarray | jax.Array)}

    def scale_leaf(path: tuple[object, ...], new: Array) -> np.ndarray:
        sent = np.array(new)
        with np.errstate(all="ignore"):
            for client, scale in scales.items():
                old = np.asarray(starts[path][client], float) if path in starts else 0.0
                sent[client] = old + scale * (sent[client] - old)
        return sent

    return jax.tree.map_with_path(scale_leaf, trained)
