"""What a run at real sites cannot have. All of it is found before the first round, by playing some rounds on shapes."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import jax
import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import MemoryAtSites
from c2prompt_jax.backends.sites import sums
from c2prompt_jax.backends.sites.encoding import decode, encode
from c2prompt_jax.backends.sites.names import Names
from c2prompt_jax.backends.sites.orders import Orders
from c2prompt_jax.backends.sites.parts import Part
from c2prompt_jax.base.arrays import PyTree, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import withholding
from c2prompt_jax.base.settings import FederationSettings, Settings
from c2prompt_jax.federation.server import Server
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.methods.requests import Backend, Minimise, Reply, Request, Trained, is_averaged
from c2prompt_jax.methods.server_work import skipping_server_work
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import changed_fields

_SIMULATED = [f"federation.{each.name}" for each in fields(FederationSettings) if each.name != "sample_share"]
_NEED_THE_IMAGES = [
    *("evaluation.references", "evaluation.novelty", "origin.round"),
    *("runtime.record_uploads", "runtime.keep_rounds", "runtime.distributed"),
]


def check_settings(settings: Settings, is_secure: bool) -> None:
    if changed := changed_fields(settings, *_SIMULATED, *_NEED_THE_IMAGES):
        raise C2PromptError(f"{changed[0]} is for simulations, and a run at real sites cannot have it. Unset it.")
    if settings.scenario.name == "domains":
        raise C2PromptError(
            "The domains scenario deals domains out to simulated clients. At real sites, use class_incremental, and "
            "give each site a folder for each phase."
        )
    if is_secure and settings.privacy.is_on and settings.privacy.sample_rate < 1:
        raise C2PromptError("privacy.sample_rate may draw a single site, whose sum hides nothing. Unset it.")


def orders_of(engine: Engine, is_secure: bool) -> Orders:
    server = engine.server
    names = Names(server.method, server.rule, engine.timeline)
    return Orders(engine.federation, names, server.init().clients, server.rule.reads_histograms, is_secure)


def rehearse(engine: Engine, orders: Orders, first_round: int = 0) -> Orders:
    """Raises what the run would raise on some later day. The result has the weighting that secure aggregation needs."""
    server = replace(engine.server, with_memory=MemoryAtSites)
    if orders.is_secure and (server.rule.compares_uploads or server.rule.memories):
        raise _reads_single_uploads()
    with skipping_server_work(), withholding():
        rounds = _rounds(engine, first_round, every_phase=orders.is_secure)
        state = _play(server, rounds, lambda: engine.guarded(Rehearsal(orders)))
        for predictor in [
            *(model.predictor for model in engine.mode.models_to_test(state)),
            engine.mode.personal_predictor(state),
        ]:
            decode(encode(predictor, orders.names), orders.names)
        if orders.is_secure and not engine.federation.is_private:
            return _with_matching_means(server, orders, rounds[:3])
    return orders


def check_sendable(engine: Engine) -> None:
    """For `check_method`, on a simulation."""
    rehearse(engine, orders_of(engine, is_secure=False))


def _rounds(engine: Engine, first: int, every_phase: bool) -> list[int]:
    """Between them, they reach every hook of a method."""
    length = engine.rounds_per_phase
    chosen = {first, first + 1, first + length - 1, first + length, engine.rounds - 1}
    return sorted(
        number
        for number in chosen.union(range(first, engine.rounds, length) if every_phase else ())
        if number < engine.rounds
    )


def _play(server: Server, rounds: list[int], backend: Callable[[], Backend]) -> RunState:
    state = server.init()
    for number in rounds:
        state = server.play(state._replace(rounds_done=number), backend(), Journal())[0]
    return state


@dataclass(frozen=True)
class Rehearsal:
    """Writes and reads the message for one site, and answers with zeros."""

    orders: Orders

    def answer(self, request: Request) -> Reply:
        order, names = self.orders.of(request), self.orders.names
        decode(encode(Part(int(request.who.argmax()), names).of(order.request), names), names)
        if order.is_secure and request.who.sum() == 1:
            raise C2PromptError(
                f"In round {request.now.number} only one site would send {request.purpose!r}, so its sum would hide "
                "nothing. Give at least two sites images in every phase, or turn secure-aggregation off."
            )
        return Reply(order.blank, request.who)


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


def _with_matching_means(server: Server, orders: Orders, rounds: list[int]) -> Orders:
    """Whatever a method or a rule does with its uploads, it must come out the same from one of their means alone."""

    def outcome(tried: Orders, as_mean: bool) -> list[PyTree]:
        state = _play(server, rounds, lambda: _RandomTraining(tried, as_mean))
        return jax.tree.leaves((state.method, state.rule))

    for tried in (replace(orders, weighting=weighting) for weighting in sums.WEIGHTINGS):
        pairs = zip(outcome(tried, as_mean=False), outcome(tried, as_mean=True), strict=True)
        if all(np.allclose(mean, plain, rtol=0, atol=1e-3 * np.abs(plain).max(initial=0)) for plain, mean in pairs):
            return tried
    raise _reads_single_uploads()


def _reads_single_uploads() -> C2PromptError:
    return C2PromptError(
        "This method or its rule reads single uploads, and under secure aggregation the server sees only their mean. "
        "Use one that only averages, such as fed_lora with fedavg, fedprox or a server optimiser, or turn "
        "secure-aggregation off."
    )
