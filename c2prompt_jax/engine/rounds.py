"""One round of a federation: local training, the server's rule, and the checks that keep its state finite."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Aggregator, Uploads
from c2prompt_jax.arrays import PyTree, where_rows
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.engine.clients import Journal
from c2prompt_jax.engine.rehearsal import RehearsedClients
from c2prompt_jax.engine.timeline import Timeline
from c2prompt_jax.errors import C2PromptError, first_line
from c2prompt_jax.methods.interface import Clients, Federation, Method, Round


@dataclass(frozen=True)
class Server:
    method: Method
    timeline: Timeline
    aggregator: Aggregator | None = None

    def play(self, state: PyTree, number: int, clients_in: Callable[[Round], Clients]) -> tuple[PyTree, dict[str, Any]]:
        """The method's state after round `number`, and the aggregation's diagnostics."""
        now = self.timeline.round(number)
        if now.in_phase == 0:
            if number:
                before = self.timeline.round(number - 1)
                state = self.method.end_phase(state, before, clients_in(before))
            state = self.method.start_phase(state, now, clients_in(now))
            require_finite(state, "The server's state at the start of the phase", number)
        uploads = self.method.train(state, now, clients_in(now))
        require_finite((uploads.prompts, uploads.heads), "What the clients trained", number)
        prompts, diagnostics = self._aggregate(uploads)
        prompts = where_rows(uploads.active, prompts, uploads.previous)
        require_finite(prompts, "The result of the aggregator", number)
        state = self.method.commit(state, now, uploads._replace(prompts=prompts))
        require_finite(state, "The server's state", number)
        return state, jax.tree.map(lambda value: np.asarray(value).tolist(), diagnostics)

    def check_aggregator(self, backbone: Backbone, federation: Federation) -> None:
        """Traces a user's aggregator on the shapes of the uploads, so that its mistakes show before training."""
        if self.aggregator is None:
            return
        first = self.timeline.round(0)
        uploads = self.method.train(self.method.init(), first, RehearsedClients(backbone, federation, first, Journal()))
        try:
            returned = jax.eval_shape(self._user_rule, uploads)
        except Exception as error:
            raise C2PromptError(
                f"The aggregator failed with {type(error).__name__}: {first_line(error)}\n"
                "It is jitted, so it must use jax.numpy and cannot branch on values. These uploads have "
                f"{', '.join(name for name, value in uploads._asdict().items() if value is not None)}."
            ) from error
        found, wanted = (jax.tree.map(lambda leaf: list(leaf.shape), tree) for tree in (returned, uploads.prompts))
        if found != wanted:
            raise C2PromptError(
                f"The aggregator must return the shapes of uploads.prompts, {wanted}, but returned {found}."
            )

    def _aggregate(self, uploads: Uploads) -> tuple[PyTree, dict[str, Any]]:
        if self.aggregator is None:
            return self.method.aggregate(uploads)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), self._user_rule(uploads), uploads.prompts), {}

    @cached_property
    def _user_rule(self) -> Aggregator:
        aggregator = self.aggregator
        assert aggregator is not None
        return jax.jit(lambda uploads: aggregator(uploads))


def require_finite(tree: PyTree, source: str, round_number: int) -> None:
    for path, finite in jax.tree.leaves_with_path(jax.device_get(_all_finite(tree))):
        if not finite:
            where = jax.tree_util.keystr(path, simple=True, separator=".")
            raise C2PromptError(f"{source} is not finite ({where}) in round {round_number}.")


@jax.jit
def _all_finite(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.isfinite(leaf).all(), tree)
