"""Builds a reply from the results of one chunk of clients after another."""

import jax
import numpy as np

from c2prompt_jax.backends.shapes import ShapesBackend
from c2prompt_jax.backends.vmap.job import Job
from c2prompt_jax.base.arrays import PyTree, take
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.requests import Minimise


def collect(by_client: PyTree, job: Job, chunk: np.ndarray, by_lane: PyTree) -> PyTree:
    """Writes a chunk's results to its clients' rows of `by_client`, which starts as zeros if it is None."""
    if by_client is None:
        clients = len(job.clients.class_mask)
        by_client = jax.tree.map(lambda leaf: np.zeros((clients, *leaf.shape[2:]), leaf.dtype), by_lane)
    for everyone, lanes in zip(jax.tree.leaves(by_client), jax.tree.leaves(by_lane), strict=True):
        everyone[chunk[chunk >= 0]] = lanes[chunk >= 0]
    return by_client


class TrainedByClient:
    """Every client's trained parameters and tally."""

    def __init__(self, job: Job) -> None:
        self._job, self.params, self.tally = job, jax.tree.map(np.array, job.clients.start), None

    def add(self, chunk: np.ndarray, params: PyTree, tally: PyTree) -> None:
        collect(self.params, self._job, chunk, params)
        self.tally = collect(self.tally, self._job, chunk, tally)


class TrainedSum:
    """The weighted sum of the clients' updates, of which no more than a chunk's are ever held."""

    def __init__(self, job: Job, request: Minimise, federation: Federation) -> None:
        self._job, self._request = job, request
        self.params = jax.tree.map(np.zeros_like, take(job.clients.start, 0))
        self.tally = ShapesBackend(federation).blank_result(request).tally if request.weigh else None

    def add(self, chunk: np.ndarray, params: PyTree, tally: PyTree) -> None:
        weights, weigh = self._request.update_weights, self._request.weigh
        assert weights is not None
        if not weigh:
            self.tally = collect(self.tally, self._job, chunk, tally)
        for lane in map(tuple, np.argwhere((chunk >= 0) & (weights[chunk] != 0))):
            update = self._request.weighted_update(int(chunk[lane]), *take((params, tally), lane))
            if weigh:
                self.tally = jax.tree.map(np.add, self.tally, take(tally, lane))
            self.params = jax.tree.map(np.add, self.params, update)
