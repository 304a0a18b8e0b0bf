"""What a site is asked to do for a request, and the shapes that its answer must have."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from c2prompt_jax.backends.memory import Entries, WithMemory
from c2prompt_jax.backends.shapes import ShapesBackend
from c2prompt_jax.backends.sites import sums
from c2prompt_jax.backends.sites.names import Names
from c2prompt_jax.backends.sites.replies import of_first_client
from c2prompt_jax.base.arrays import PyTree, in_float64
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.objective import Objective, Wrapped
from c2prompt_jax.methods.requests import Map, Minimise, Pool, Request


class Order(NamedTuple):
    request: Request  # As the sites get it.
    blank: PyTree  # The values of a reply that nobody answered.
    like: PyTree  # The shapes of one site's values.
    is_secure: bool  # Whether those are added up by secure aggregation.
    options: dict[str, Any]  # What a site is to leave out of its reply.


@dataclass(frozen=True)
class Orders:
    federation: Federation
    names: Names
    blank_memory: Entries  # As clients start. It gives only shapes.
    reads_histograms: bool
    is_secure: bool
    weighting: sums.Weighting = sums.WEIGHTINGS[0]

    def shares(self, request: Request) -> dict[int, sums.Share]:
        clients = np.flatnonzero(request.who).tolist()
        return {client: sums.Share.of(request, self.federation, client, self.weighting) for client in clients}

    def of(self, request: Request) -> Order:
        """Refuses a request whose answer a real server may not have."""
        sends_tally = not isinstance(request, Minimise) or self.reads_histograms or not _tallies_histograms(request)
        options = {"sends_tally": sends_tally, "sends_losses": not (self.is_secure or self.federation.is_private)}
        asked, blank = request if self.is_secure else _left_to_the_server(request), self._unanswered(request)
        like = as_sent(asked, blank if asked is request else self._unanswered(asked), options)
        if self.is_secure:
            sums.require_only_sums(request, like, self.federation.is_private)
        return Order(asked, blank, like, self.is_secure and sums.has_terms(request, like), options)

    def _unanswered(self, request: Request) -> PyTree:
        backend = WithMemory(ShapesBackend(self.federation), self.blank_memory)
        return backend.answer(replace(request, who=np.zeros_like(request.who))).values


def as_sent(request: Request, values: PyTree, options: dict[str, Any]) -> PyTree:
    """What the first client of a reply sends."""
    if isinstance(request, Map) and jax.tree.leaves(values):
        raise C2PromptError(
            f"This method asks for a result of each image, for {request.purpose!r}, and a real site sends only sums "
            "over its images. Use clients.sum, or let the results stay at the site with `keep`."
        )
    values = of_first_client(request, values)
    if not isinstance(request, Minimise):
        return in_float64(values) if isinstance(request, Pool) else values  # A pool's counts are floats too.
    tally, losses = values.tally if options["sends_tally"] else None, values.losses if options["sends_losses"] else None
    return values._replace(tally=tally, losses=losses)


def _left_to_the_server(request: Request) -> Request:
    """Without what the server does to each answer as it arrives."""
    if isinstance(request, Minimise) and request.update_weights is not None:
        return replace(request, update_weights=None, weigh=None)
    return replace(request, limit=None) if isinstance(request, Pool) and request.limit else request


def _tallies_histograms(request: Minimise) -> bool:
    objective: Objective = request.objective
    while isinstance(objective, Wrapped) and not objective.tallies_histograms:
        objective = objective.inner
    return objective.tallies_histograms
