"""Keeps a private round's noisy sum from the moment at which it is made.

Sites are sent the model that follows from it before the round's checkpoint is saved. A resumed server that drew new
noise would show them the same sum a second time, so it takes the stored one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from c2prompt_jax.methods.requests import Backend, Minimise, Pool, Reply, Request
from c2prompt_jax.store.checkpoints import Checkpoints


@dataclass(frozen=True)
class ReleasedOnce:
    backend: Backend
    on_shapes: Backend  # It answers in the same shapes, and asks no site.
    stored: Checkpoints
    require_answers: Callable[[], None]  # A sum that no site has added to must not become the round's for good.

    def answer(self, request: Request) -> Reply:
        if not isinstance(request, Pool | Minimise):
            return self.backend.answer(request)
        if (number := request.now.number) in self.stored.rounds():
            like = jax.tree.map(np.asarray, self.on_shapes.answer(request).values)
            return Reply(self.stored.read(number, None, None, like).clients, request.who)
        reply = self.backend.answer(request)
        self.require_answers()
        self.stored.save(number, None, None, None, reply.values)
        return reply
