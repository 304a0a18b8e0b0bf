"""What an aggregation rule adds to local training: penalties in the clients' loss, and requests after it."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import ClientModel, Rule
from c2prompt_jax.aggregation.interface import has_prompts_and_head, prompts_and_head
from c2prompt_jax.base.arrays import STATIC, Array, PyTree, pytree, where_rows
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.methods.markers import Memory
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.requests import Backend, Minimise, Reply, Request, Sum, is_training

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@pytree
class Penalised(Objective):
    """A method's objective with a rule's penalties. `own` is the method's `own`, and the round's first prompts."""

    inner: Objective
    round: Array
    rule: Rule = field(metadata=STATIC)
    class_count: int = field(metadata=STATIC)

    def model(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> ClientModel:
        def forward(prompts: PyTree, batch: Batch) -> Array:
            changed = params | {"prompts": prompts} if has_prompts_and_head(params) else prompts
            return self.inner.logits(backbone, changed, own[0], batch)

        prompts, head = prompts_and_head(params)
        return ClientModel(prompts, own[1], head, self.round, jax.nn.one_hot(batch.classes, self.class_count), forward)

    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[dict[str, Array], PyTree]:
        terms, tally = self.inner.terms(backbone, params, own[0], batch)
        model = self.model(backbone, params, own, batch)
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

    def after_step(self, params: PyTree, own: PyTree) -> PyTree:
        return self.inner.after_step(params, own[0])

    def summarise(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> PyTree:
        return self.inner.summarise(backbone, params, own[0], batch)


def _answer_requests(objective: Penalised, backbone: "Backbone", own: PyTree, batch: Batch) -> dict[str, PyTree]:
    model = objective.model(backbone, own[0], own[1], batch)
    return {name: request(model, batch) for name, request in objective.rule.requests.items()}


@dataclass
class WithRule:
    """Applies a rule to each local training of one round.

    Attributes:
        statistics: Each client's answers to the rule's requests, after its last training.
        previous_heads: Each client's head before its first training in this round.
    """

    backend: Backend
    rule: Rule
    is_methods_own: bool
    class_count: int
    statistics: dict[str, PyTree] | None = None
    previous_heads: PyTree = None
    has_trained: np.ndarray | None = None  # [K]

    def answer(self, request: Request) -> Reply:
        if not (isinstance(request, Minimise) and is_training(request)):
            return self.backend.answer(request)
        if request.update_weights is not None and (not self.is_methods_own or self.rule.requests):
            raise C2PromptError("This method averages its clients as they arrive, so a rule has nothing to act on.")
        penalised = Penalised(request.objective, jnp.asarray(request.now.number), self.rule, self.class_count)
        prompts, heads = prompts_and_head(request.params)
        own = request.own, prompts
        reply = self.backend.answer(replace(request, objective=penalised, own=own) if self.rule.penalties else request)

        earlier = np.zeros_like(request.who) if self.has_trained is None else self.has_trained
        self.has_trained = earlier | request.who
        if jax.tree.leaves(heads) == [] or _same_shapes(heads, prompts_and_head(reply.values.params)[1]):
            self.previous_heads = _by_client(earlier, self.previous_heads, heads)
        if not self.rule.requests:
            return reply
        asked = {name: getattr(request, name) for name in ("now", "who", "unlabelled")}
        function = Partial(_answer_requests, penalised)
        answers = self.backend.answer(
            Sum(
                purpose="requests",
                function=function,
                own=(_with_kept_parts(reply.values.params, request.params), own),
                **asked,
            )
        )
        self.statistics = _by_client(~request.who, self.statistics, answers.values)
        return reply._replace(statistics=answers.values)


def _with_kept_parts(sent: PyTree, start: PyTree) -> PyTree:
    """A client's whole trained model: what it sent, and the `Memory` of any part that stayed with it."""
    if not any(isinstance(leaf, Memory) for leaf in jax.tree.leaves(start)):
        return sent
    return jax.tree.map(lambda before, after: before if after is None else after, start, sent)


def _by_client(keeps_earlier: np.ndarray, earlier: PyTree, latest: PyTree) -> PyTree:
    if not (keeps_earlier.any() and _same_shapes(earlier, latest)):
        return latest
    return where_rows(jnp.asarray(keeps_earlier), earlier, latest)


def _same_shapes(first: PyTree, second: PyTree) -> bool:
    return bool(jax.tree.map(np.shape, first) == jax.tree.map(np.shape, second))
