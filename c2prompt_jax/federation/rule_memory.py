"""What a rule has each client remember between rounds, and the server's means of that."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation.interface import ClientMemory, LocalTraining, Rule, prompts_and_head
from c2prompt_jax.backends.memory import Entries
from c2prompt_jax.base.arrays import PyTree, for_each, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.names import RULE_ENTRY
from c2prompt_jax.methods.markers import Keep, Memory
from c2prompt_jax.methods.recipe import Optimizer
from c2prompt_jax.methods.requests import Backend, Minimise, Send


def blank_entries(rule: Rule, params: PyTree) -> Entries:
    """By the rule's own names, for clients that train `params` [K, ...]."""
    model = prompts_and_head(params)
    return {name: jax.device_get(jax.vmap(memory.init)(model)) for name, memory in rule.memories.items()}


def blank_means(rule: Rule, entries: Entries) -> dict[str, PyTree]:
    return {name: take(entries[name], 0) for name, memory in rule.memories.items() if memory.shares_mean}


def starts_afresh(memory: ClientMemory, number: int, in_phase: int) -> bool:
    """Whether entries are reset in a round: with each phase, and on falling due."""
    return memory.is_due(number) and not (in_phase and memory.is_due(number - 1))


@dataclass
class RuleMemory:
    """Over one round. A client whose upload is lost keeps its old entry, so that the mean stays that of all entries."""

    rule: Rule
    means: dict[str, PyTree]
    delivering: np.ndarray  # [K]
    population: int  # The clients of the phase, whether they are sampled or not.

    def recall(self, backend: Backend, request: Minimise) -> tuple[PyTree, PyTree]:
        """The entries and the means, for a request's `own`."""
        now, everyone = request.now, np.ones_like(request.who)
        for name, memory in self.rule.memories.items():
            if starts_afresh(memory, now.number, now.in_phase):
                blank = blank_entries(self.rule, request.params)
                forget = Keep(RULE_ENTRY + name, _replaced)
                backend.answer(_message(request, everyone, blank[name], forget))
                self.means = self.means | blank_means(replace(self.rule, memories={name: memory}), blank)
        return {name: Memory(RULE_ENTRY + name) for name in self.rule.memories}, for_each(len(everyone), self.means)

    def store(self, backend: Backend, request: Minimise, trained: PyTree, batch_size: int) -> dict[str, PyTree]:
        """Has the request's clients update their entries. Returns the changes that they send, [K, ...]."""
        changes = {}
        for name, memory in self.rule.memories.items():
            if memory.is_due(request.now.number):
                training = LocalTraining(
                    *map(prompts_and_head, (request.params, trained, _step_sizes(request, batch_size)))
                )
                own = for_each(len(request.who), self.means.get(name)), training
                keep = Keep(RULE_ENTRY + name, partial(_updated, memory))
                sent = backend.answer(_message(request, request.who & self.delivering, own, keep)).values
                if memory.shares_mean:
                    mean = jax.tree.map(lambda old, new: old + new.sum(0) / self.population, self.means[name], sent)
                    self.means, changes[name] = self.means | {name: mean}, sent
        return changes


def require_suitable_optimizer(rule: Rule, request: Minimise) -> None:
    optimizer = request.recipe.optimizer
    plain_sgd = Optimizer(
        "sgd", weight_decay=optimizer.weight_decay, encoder_factor=optimizer.encoder_factor, epsilon=optimizer.epsilon
    )
    is_plain = replace(optimizer, momentum=optimizer.momentum or None) == plain_sgd
    if any(memory.needs_plain_sgd for memory in rule.memories.values()) and not is_plain:
        raise C2PromptError(
            "SCAFFOLD reads a client's gradients off its update, which holds only under plain SGD. Set "
            "train.optimizer=sgd, with no train.momentum, train.clip_norm, train.schedule or train.warmup."
        )


def _message(request: Minimise, who: np.ndarray, values: PyTree, keep: Keep) -> Send:
    return Send(purpose="memory", now=request.now, who=who, unlabelled=request.unlabelled, own=values, keep=keep)


def _replaced(entry: PyTree, value: PyTree) -> tuple[PyTree, None]:
    return value, None


def _updated(memory: ClientMemory, entry: PyTree, given: tuple[PyTree, LocalTraining]) -> tuple[PyTree, PyTree]:
    new = memory.update(entry, *given)
    return new, jax.tree.map(jnp.subtract, new, entry) if memory.shares_mean else None


def _step_sizes(request: Minimise, batch_size: int) -> PyTree:
    """For each leaf of the params, its learning rate times each client's steps, [K]."""
    recipe, batches = request.recipe, -(-request.now.images.clip(1) // batch_size)
    steps = recipe.epochs * batches if recipe.steps is None else np.full_like(batches, recipe.steps)
    factors = recipe.optimizer.leaf_factors(request.params)
    return jax.tree.map(lambda factor: np.float32(factor * recipe.learning_rate) * steps.astype(np.float32), factors)
