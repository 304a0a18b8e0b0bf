"""One round of a federation: local training, the server's rule, and the checks that keep its state finite."""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax import aggregation
from c2prompt_jax.aggregation import Rule, Uploads
from c2prompt_jax.aggregation.interface import no_state
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.shapes import RehearsedClients
from c2prompt_jax.base.arrays import Array, PyTree, size_in_bytes, take, where_rows
from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.settings import FederationSettings
from c2prompt_jax.config.fingerprints import is_users_file
from c2prompt_jax.federation.participation import attendance
from c2prompt_jax.federation.rule_terms import Exchange
from c2prompt_jax.methods.interface import Clients, Method, Round, Trained
from c2prompt_jax.scenarios.timeline import Timeline

ClientsIn = Callable[[Round], Clients]

LARGEST_MATRIX = 128  # Rows of a rule's weights or a method's matrix, up to which a run keeps them.


class RunState(NamedTuple):
    """All that a run carries from one round to the next.

    Attributes:
        rounds_done: And so the number of the next round.
        method: The method's state, a pytree.
        rule: The state of a rule with memory.
    """

    rounds_done: int
    method: PyTree
    rule: PyTree = None


class Record(NamedTuple):
    """What a round's aggregation can be repeated from."""

    state: PyTree  # The method's, as training started.
    trained: Trained | None


@dataclass
class Outcome:
    uploads: Uploads | None = None  # As the rule was given them.
    result: Uploads | None = None  # As it returned them.
    diagnostics: dict[str, Any] = field(default_factory=dict)
    left_out: list[int] = field(default_factory=list)
    record: Record | None = None


@dataclass(frozen=True)
class Server:
    method: Method
    timeline: Timeline
    backbone: Backbone
    rule: Rule
    participation: FederationSettings = field(default_factory=FederationSettings)

    def init(self) -> RunState:
        """Also traces the rule on the shapes of the uploads, so that its mistakes show before training."""
        state = self.method.init()
        if self.rule is self.method.aggregator and self.rule.init is no_state and self.rule._recipe:
            return RunState(0, state)
        uploads = None
        try:
            uploads = self.rehearse()[0]
            memory = aggregation.initial_state(self.rule, uploads)
            jax.tree.map(np.asarray, memory)  # As a checkpoint will.
            jax.eval_shape(partial(aggregation.apply, self.rule), uploads, memory, jax.random.key(0))
        except C2PromptError:
            raise
        except Exception as error:
            raise C2PromptError(_explain(error, uploads)) from error
        return RunState(0, state, memory)

    def rehearse(self) -> tuple[Uploads, Record]:
        """Stand-ins with the shapes of every round's."""
        state, federation, now = self.method.init(), self.method.federation, self.timeline.round(0)
        clients = RehearsedClients(self.backbone, federation, now, Journal())
        exchange = Exchange(clients, federation, now, self.rule, FederationSettings(), now.active)
        uploads = self._as_sent(self.method.train(state, now, exchange)[1], exchange)
        if exchange.trained is None and (self.rule.requests or self.rule.penalties):
            raise C2PromptError('This rule reaches into local training, but the method has none called "training".')
        return uploads, Record(state, exchange.trained)

    def play(self, state: RunState, clients_in: ClientsIn) -> tuple[RunState, Outcome]:
        number, method_state = state.rounds_done, state.method
        now = self.timeline.round(number)
        if now.in_phase == 0:
            if number and (before := self.timeline.round(number - 1)).active.any():
                method_state = self.method.end_phase(method_state, before, clients_in(before))
            if now.active.any():
                method_state = self.method.start_phase(method_state, now, clients_in(now))
            require_finite(method_state, "The server's state at the start of the phase", number)
        return self.exchange(state._replace(method=method_state), clients_in)

    def exchange(
        self, state: RunState, clients_in: ClientsIn, recorded: Trained | None = None, all_weights: bool = False
    ) -> tuple[RunState, Outcome]:
        """The part of a round that follows any start of a phase."""
        number, federation = state.rounds_done, self.method.federation
        now = self.timeline.round(number)
        sampled, delivering = attendance(self.participation, federation.seed, number, now.active)
        if not sampled.any():
            return state._replace(rounds_done=number + 1), Outcome()
        now = now._replace(active=sampled)
        exchange = Exchange(clients_in(now), federation, now, self.rule, self.participation, delivering, recorded)
        method_state, uploads = self.method.train(state.method, now, exchange)
        uploads = self._as_sent(uploads, exchange)

        faulty = np.isin(range(len(sampled)), self.participation.scaled_clients + self.participation.broken_clients)
        spoilt = faulty & ~np.asarray(_finite_rows(uploads)) if faulty.any() else faulty
        uploads = _only(uploads, delivering & ~spoilt)
        require_finite((uploads.prompts, uploads.heads, uploads.statistics), "What the clients trained", number)
        outcome = Outcome(
            uploads, uploads, {}, np.flatnonzero(delivering & spoilt).tolist(), Record(state.method, exchange.trained)
        )
        if not uploads.active.any():
            return RunState(number + 1, method_state, state.rule), outcome

        key = jax.random.fold_in(jax.random.key(np.uint32(federation.seed)), number)
        outcome.result, memory, outcome.diagnostics = _apply(self.rule, all_weights, uploads, state.rule, key)
        require_finite(outcome.result.prompts, "The result of the aggregator", number)
        require_finite({"heads": outcome.result.heads, "state": memory}, "The result of the aggregator", number)
        method_state = self.method.commit(method_state, now, outcome.result)
        require_finite(method_state, "The server's state", number)
        return RunState(number + 1, method_state, memory), outcome

    def _as_sent(self, uploads: Uploads, exchange: Exchange) -> Uploads:
        """Leaves out what the rule does not read, and counts the traffic that depends on the rule."""
        if uploads.histograms is not None and self.rule.reads_histograms:
            # A client sends the columns of its own classes, and their counts.
            exchange.count_traffic(up=4 * self.timeline.head_size * (math.prod(uploads.histograms.shape[1:-1]) + 1))
        if (bits := self.rule.bits(exchange.now.number)) < 32:
            whole = take(uploads.prompts, 0)
            with_ranges = sum(math.ceil(leaf.size * bits / 8) + 8 for leaf in jax.tree.leaves(whole))
            exchange.count_traffic(up=with_ranges - size_in_bytes(whole))
        histograms = uploads.histograms if self.rule.reads_histograms else None
        added = {"histograms": histograms, "statistics": exchange.statistics, "previous_heads": exchange.previous_heads}
        return jax.tree.map(jnp.asarray, uploads._replace(**added))


def _explain(error: Exception, uploads: Uploads | None) -> str:
    """What a rule raised, where in the user's code, and what it had to work with."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    where = f" on line {frames[-1].lineno} of {frames[-1].filename}" if frames else ""
    message = f"The aggregator failed{where} with {type(error).__name__}: {first_line(error)}"
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return f"{message}\nIt is jitted, so it must use jax.numpy and cannot branch on values."
    present = [name for name in (*Uploads._fields, "images", "updates") if getattr(uploads, name, None) is not None]
    return f"{message}\nThese uploads have {', '.join(present)}." if present else message


@partial(jax.jit, static_argnums=(0, 1))
def _apply(rule: Rule, all_weights: bool, uploads: Uploads, state: PyTree, key: Array) -> tuple[Any, ...]:
    result, state, diagnostics = aggregation.apply(rule, uploads, state, key)
    if not all_weights and max(jnp.shape(diagnostics.get("weights", 0)), default=0) > LARGEST_MATRIX:
        del diagnostics["weights"]
    return result, state, diagnostics


@jax.jit
def _only(uploads: Uploads, arrived: Array) -> Uploads:
    """The server has nothing of a client whose upload did not arrive."""
    own = {name: getattr(uploads, name) for name in ("histograms", "class_counts", "heads", "losses", "statistics")}
    blank = jax.tree.map(jnp.zeros_like, own)
    own = where_rows(arrived, own, blank | {"heads": uploads.previous_heads or blank["heads"]})
    return uploads._replace(prompts=where_rows(arrived, uploads.prompts, uploads.previous), active=arrived, **own)


@jax.jit
def _finite_rows(uploads: Uploads) -> Array:
    leaves = jax.tree.leaves((uploads.prompts, uploads.heads, uploads.losses))
    return jnp.stack([jnp.isfinite(leaf).reshape(len(leaf), -1).all(1) for leaf in leaves]).all(0)


def require_finite(tree: PyTree, source: str, round_number: int) -> None:
    for path, finite in jax.tree.leaves_with_path(jax.device_get(_all_finite(tree))):
        if not finite:
            where = jax.tree_util.keystr(path, simple=True, separator=".")
            raise C2PromptError(f"{source} is not finite ({where}) in round {round_number}.")


@jax.jit
def _all_finite(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.isfinite(leaf).all(), tree)
