"""Tries on random uploads whether a method and its rule need no more than the mean that secure aggregation gives."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np

from c2prompt_jax.backends.sites import sums
from c2prompt_jax.backends.sites.orders import Orders
from c2prompt_jax.base.arrays import PyTree, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.methods.requests import Backend, Minimise, Reply, Request, Trained, is_averaged


@dataclass(frozen=True)
class _RandomTraining:
    """Answers local training with random steps or, `as_mean`, with what secure aggregation makes of those."""

    orders: Orders
    as_mean: bool

    def answer(self, request: Request) -> Reply:
        order = self.orders.of(request)
        if not (isinstance(request, Minimise) and order.is_secure and request.who.any()) or is_averaged(request):
            return Reply(order.blank, request.who)
        random, shares = np.random.RandomState(request.now.number), self.orders.shares(request)
        params = jax.tree.map(np.array, order.blank.params)
        for client, share in shares.items():
            in_use = self.orders.federation.class_mask[request.now.task_ids[client]]
            heads = sums.head_leaves(take(params, client), share)
            for leaf, is_head in zip(*map(jax.tree.leaves, (params, heads)), strict=True):
                step = random.normal(size=leaf.shape[1:])
                leaf[client] += (step.T * in_use).T if is_head else step
        trained = Trained(params, order.blank.tally, jax.numpy.asarray(random.uniform(size=len(request.who))))
        if not self.as_mean:
            return Reply(trained, request.who)
        terms = [sums.terms_of(request, trained._replace(params=take(params, each)), shares[each]) for each in shares]
        return Reply(
            sums.reply_from(request, order.blank, jax.tree.map(lambda *parts: sum(parts), *terms), shares), request.who
        )


def with_matching_means(orders: Orders, play: Callable[[Backend], RunState]) -> Orders:
    """Finds the weighting under which the rounds that `play` plays come out the same from the uploads' mean alone."""

    def outcome(tried: Orders, as_mean: bool) -> list[PyTree]:
        state = play(_RandomTraining(tried, as_mean))
        return jax.tree.leaves((state.method, state.rule))

    for tried in (replace(orders, weighting=weighting) for weighting in sums.WEIGHTINGS):
        pairs = zip(outcome(tried, as_mean=False), outcome(tried, as_mean=True), strict=True)
        if all(np.allclose(mean, plain, rtol=0, atol=1e-3 * np.abs(plain).max(initial=0)) for plain, mean in pairs):
            return tried
    raise reads_single_uploads()


def reads_single_uploads() -> C2PromptError:
    return C2PromptError(
        "This method or its rule reads single uploads, and under secure aggregation the server sees only their mean. "
        "Use one that only averages, such as fed_lora with fedavg, fedprox or a server optimiser, or turn "
        "secure-aggregation off."
    )
