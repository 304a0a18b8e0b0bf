"""What a run at real sites cannot have. All of it is found before the first round, by playing some rounds on shapes."""

from dataclasses import dataclass, fields, replace
from functools import partial

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import MemoryAtSites
from c2prompt_jax.backends.sites.encoding import decode, encode
from c2prompt_jax.backends.sites.names import Names
from c2prompt_jax.backends.sites.orders import Orders
from c2prompt_jax.backends.sites.parts import Part
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import withholding
from c2prompt_jax.base.settings import FederationSettings, Settings
from c2prompt_jax.deployment.only_means import reads_single_uploads, with_matching_means
from c2prompt_jax.federation.server import Server
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.methods.requests import Backend, Reply, Request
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
        raise reads_single_uploads()
    with skipping_server_work(), withholding():
        rounds = _rounds(engine, first_round, every_phase=orders.is_secure)
        state = _play(server, rounds, engine.guarded(Rehearsal(orders)))
        tested = [model.predictor for model in engine.mode.models_to_test(state)], engine.mode.personal_predictor(state)
        decode(encode(tested, orders.names), orders.names)
        if orders.is_secure and not engine.federation.is_private:
            return with_matching_means(orders, partial(_play, server, rounds[:3]))
    return orders


def check_sendable(engine: Engine) -> None:
    """For `check_method`, on a simulation."""
    rehearse(engine, orders_of(engine, is_secure=False))


def _rounds(engine: Engine, first: int, every_phase: bool) -> list[int]:
    """Between them, they reach every hook of a method."""
    length = engine.rounds_per_phase
    chosen = {first, first + 1, first + length - 1, first + length, engine.rounds - 1}
    chosen.update(range(first, engine.rounds, length) if every_phase else ())
    return sorted(number for number in chosen if number < engine.rounds)


def _play(server: Server, rounds: list[int], backend: Backend) -> RunState:
    state = server.init()
    for number in rounds:
        state = server.play(state._replace(rounds_done=number), backend, Journal())[0]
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
