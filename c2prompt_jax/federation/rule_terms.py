"""Stands between a method and its clients for one round, and adds what the rule and the simulated faults call for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import ClientModel, Rule
from c2prompt_jax.base.arrays import Array, PyTree, size_in_bytes, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import FederationSettings
from c2prompt_jax.methods.interface import (
    STATIC,
    TRAINING,
    Batch,
    Clients,
    Federation,
    LabelTokens,
    Objective,
    Recipe,
    Round,
    Trained,
    pytree,
)

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@pytree
class Extended(Objective):
    """A method's objective with a rule's penalties. `own` is the method's, the previous prompts, and the classes."""

    inner: Objective
    round: Array
    rule: Rule = field(metadata=STATIC)
    class_count: int = field(metadata=STATIC)

    def model(self, backbone: "Backbone", params: PyTree, own: PyTree) -> ClientModel:
        def forward(prompts: PyTree, batch: Batch) -> Array:
            return self.inner.logits(backbone, params | {"prompts": prompts}, own[0], batch)

        classes = jax.nn.one_hot(own[2], self.class_count)
        return ClientModel(params["prompts"], own[1], params["head"], self.round, classes, forward)

    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[dict[str, Array], PyTree]:
        terms, tally = self.inner.terms(backbone, params, own[0], batch)
        model = self.model(backbone, params, own)
        for name, penalty in self.rule.penalties.items():
            terms[f"{name}_penalty"] = jnp.broadcast_to(penalty(model, batch), batch.mask.shape)
        return terms, tally

    def weights(self, own: PyTree, labels: Array, mask: Array) -> dict[str, Array]:
        return self.inner.weights(own[0], labels, mask)

    def combine(self, own: PyTree, totals: dict[str, Array]) -> dict[str, Array] | None:
        penalties = {name: totals[name] for name in (f"{name}_penalty" for name in self.rule.penalties)}
        combined = self.inner.combine(own[0], {name: totals[name] for name in totals if name not in penalties})
        return combined and combined | penalties

    def teach(self, backbone: "Backbone", start: PyTree, own: PyTree, batch: Batch) -> Array | None:
        return self.inner.teach(backbone, start, own[0], batch)


def _answer_requests(objective: Extended, backbone: "Backbone", own: PyTree, batch: Batch) -> dict[str, PyTree]:
    model = objective.model(backbone, *own)
    return {name: request(model, batch) for name, request in objective.rule.requests.items()}


@dataclass
class Exchange:
    """Implements `methods.interface.Clients`, for a method's `train`."""

    clients: Clients
    federation: Federation
    now: Round
    rule: Rule
    faults: FederationSettings
    delivering: np.ndarray
    trained: Trained | None = None  # Before any fault. If it is given, as from a recording, nobody trains.
    statistics: dict[str, PyTree] | None = None
    previous_heads: PyTree = None

    def sum(self, *arguments: Any, **options: Any) -> PyTree:
        return self.clients.sum(*arguments, **options)

    def pool(self, *arguments: Any, **options: Any) -> PyTree:
        return self.clients.pool(*arguments, **options)

    def count_traffic(self, up: int = 0, down: int = 0, who: np.ndarray | None = None) -> None:
        self.clients.count_traffic(down=down, who=who)
        self.clients.count_traffic(up=up, who=self.delivering if who is None else who & self.delivering)

    def minimise(
        self,
        purpose: str,
        objective: Objective,
        params: PyTree,
        recipe: Recipe,
        own: PyTree = None,
        who: np.ndarray | None = None,
        label_tokens: LabelTokens | None = None,
    ) -> Trained:
        if purpose != TRAINING:
            return self.clients.minimise(purpose, objective, params, recipe, own, who, label_tokens)
        if not isinstance(params, dict) or not {"prompts", "head"} <= params.keys():
            raise C2PromptError(f'The params of a method\'s "{TRAINING}" must be a dict of `prompts` and `head`.')
        extended = Extended(objective, jnp.asarray(self.now.number), self.rule, self.federation.class_count)
        extended_own = own, params["prompts"], self.federation.task_classes[self.now.task_ids]
        self.previous_heads = params["head"]
        if self.trained is None:
            objective, own = (extended, extended_own) if self.rule.penalties else (objective, own)
            self.trained = self.clients.minimise(purpose, objective, params, recipe, own, who, label_tokens)
        if self.rule.requests:
            answer: Callable[..., PyTree] = Partial(_answer_requests, extended)
            self.statistics = self.clients.sum("requests", answer, (self.trained.params, extended_own), who)
            self.count_traffic(up=size_in_bytes(take(self.statistics, 0)), who=who)
        return self.trained._replace(params=self._with_faults(self.trained.params, params))

    def _with_faults(self, trained: PyTree, start: PyTree) -> PyTree:
        scales = dict.fromkeys(self.faults.scaled_clients, self.faults.update_scale)
        scales |= dict.fromkeys(self.faults.broken_clients, np.nan)

        def spoil(new: Array, old: Array) -> np.ndarray:
            sent = np.array(new)
            with np.errstate(all="ignore"):
                for client, scale in scales.items():
                    sent[client] = np.asarray(old[client]) + scale * (sent[client] - np.asarray(old[client], float))
            return sent

        return jax.tree.map(spoil, trained, start) if scales else trained
