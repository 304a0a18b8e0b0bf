"""What an aggregation rule adds to local training: penalties in the clients' loss, and requests after it."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import ClientModel, Rule
from c2prompt_jax.aggregation.interface import has_prompts_and_head, prompts_and_head
from c2prompt_jax.base.arrays import STATIC, Array, PyTree, pytree, where_rows
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.federation.rule_memory import RuleMemory, blank_entries, require_suitable_optimizer
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.markers import MARKERS, Memory
from c2prompt_jax.methods.objective import Batch, Wrapped
from c2prompt_jax.methods.requests import Backend, Minimise, Reply, Request, Sum, is_training

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


class _RoundStart(NamedTuple):
    """What a rule's functions are told on one client, besides its current parameters."""

    prompts: PyTree
    head: PyTree
    memory: PyTree
    means: PyTree


@pytree
class Penalised(Wrapped):
    """A method's objective with a rule's penalties. The wrapper's `own` is a `_RoundStart`."""

    round: Array
    progress: float
    rule: Rule = field(metadata=STATIC)
    class_count: int = field(metadata=STATIC)

    def model(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> ClientModel:
        (prompts, head), start = prompts_and_head(params), own[1]

        def forward(prompts: PyTree, batch: Batch, head: PyTree = head) -> Array:
            changed = params | {"prompts": prompts, "head": head} if has_prompts_and_head(params) else prompts
            return self.inner.logits(backbone, changed, own[0], batch)

        classes = jax.nn.one_hot(batch.classes, self.class_count)
        further = start.head, self.progress, start.memory, start.means
        return ClientModel(prompts, start.prompts, head, self.round, classes, forward, *further)

    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[dict[str, Array], PyTree]:
        terms, tally = self.inner.terms(backbone, params, own[0], batch)
        model = self.model(backbone, params, own, batch)
        for name, penalty in self.rule.penalties.items():
            terms[f"{name}_penalty"] = jnp.broadcast_to(penalty(model, batch), batch.mask.shape)
        return terms, tally

    def combine(self, own: PyTree, totals: dict[str, Array]) -> dict[str, Array] | None:
        penalties = {name: totals[name] for name in (f"{name}_penalty" for name in self.rule.penalties)}
        combined = self.inner.combine(own[0], {name: totals[name] for name in totals if name not in penalties})
        return combined and combined | penalties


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
    federation: Federation
    memory: RuleMemory | None = None  # None while only the shapes of a round are found.
    statistics: dict[str, PyTree] | None = None
    previous_heads: PyTree = None
    has_trained: np.ndarray | None = None  # [K]

    def answer(self, request: Request) -> Reply:
        if not (isinstance(request, Minimise) and is_training(request)):
            return self.backend.answer(request)
        if request.update_weights is not None and (not self.is_methods_own or self.rule.requests):
            raise C2PromptError("This method averages its clients as they arrive, so a rule has nothing to act on.")
        if self.rule.needs_one_model:
            _require_one_model(request, self.federation)
        require_suitable_optimizer(self.rule, request)
        position = jnp.asarray(request.now.number), request.phase_span[0]
        penalised = Penalised(request.objective, *position, self.rule, self.federation.class_count)
        prompts, heads = prompts_and_head(request.params)
        blank = {} if self.memory else blank_entries(self.rule, request.params)
        recalled = self.memory.recall(self.backend, request) if self.memory else (blank, blank)
        own = request.own, _RoundStart(prompts, heads, *recalled)
        reply = self.backend.answer(replace(request, objective=penalised, own=own) if self.rule.penalties else request)

        request = replace(request, who=reply.answered)
        earlier = np.zeros_like(request.who) if self.has_trained is None else self.has_trained
        self.has_trained = earlier | request.who
        if jax.tree.leaves(heads) == [] or _same_shapes(heads, prompts_and_head(reply.values.params)[1]):
            self.previous_heads = _by_client(earlier, self.previous_heads, heads)
        if self.memory and self.rule.memories:
            trained, batch_size = reply.values.params, self.federation.train.batch_size
            reply = reply._replace(exchanged=self.memory.store(self.backend, request, trained, batch_size))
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
        return reply._replace(statistics=answers.values, answered=answers.answered)


def _require_one_model(request: Minimise, federation: Federation) -> None:
    classes = federation.task_classes[request.now.task_ids]
    for leaf in jax.tree.leaves((classes, prompts_and_head(request.params))):
        if isinstance(leaf, MARKERS) or ((rows := np.asarray(leaf)[request.who]) != rows[:1]).any():
            raise C2PromptError(
                "This rule needs all clients to train copies of one model on the same classes. Use the "
                "class_incremental or domains scenario, and a method with one shared model, such as fed_lora."
            )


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
