"""One round of a federation: local training, the server's rule, and the checks that keep its state finite."""

import traceback
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax import aggregation
from c2prompt_jax.aggregation import Rule, Uploads
from c2prompt_jax.aggregation.interface import as_rule, no_state
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import Entries, WithMemory, initial_memory
from c2prompt_jax.backends.shapes import ShapesBackend
from c2prompt_jax.base.arrays import Array, PyTree, where_rows
from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.names import RULE_ENTRY
from c2prompt_jax.base.settings import FederationSettings
from c2prompt_jax.config.fingerprints import is_users_file
from c2prompt_jax.federation.faults import WithFaults
from c2prompt_jax.federation.mixstyle import WithMixStyle, require_tokens_to_mix
from c2prompt_jax.federation.participation import attendance, first_sampled
from c2prompt_jax.federation.recorder import Record, Recorder
from c2prompt_jax.federation.rule_memory import RuleMemory, blank_entries, blank_means
from c2prompt_jax.federation.rule_terms import WithRule
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.federation.traffic import Metered
from c2prompt_jax.methods import Clients, Method, Round
from c2prompt_jax.methods.requests import Backend, Minimise, Request, is_training
from c2prompt_jax.scenarios.timeline import Timeline

LARGEST_MATRIX = 128  # Rows of a rule's weights or a method's matrix, up to which a run keeps them.


@dataclass
class Outcome:
    uploads: Uploads | None = None  # As the rule was given them.
    result: Uploads | None = None  # As it returned them.
    diagnostics: dict[str, Any] = field(default_factory=dict)
    left_out: list[int] = field(default_factory=list)
    record: Record | None = None
    recorded_memory: Entries | None = None  # The clients', as training started.


class RoundShapes(NamedTuple):
    """Stand-ins with the shapes of a round's local training."""

    uploads: Uploads
    record: Record
    requests: list[Request]

    @property
    def training(self) -> Minimise | None:
        return next((each for each in self.requests if isinstance(each, Minimise) and is_training(each)), None)


@dataclass(frozen=True)
class Server:
    method: Method
    timeline: Timeline
    chosen_rule: Rule | None = None  # A user's, in the place of the method's own.
    participation: FederationSettings = field(default_factory=FederationSettings)
    with_memory: type[WithMemory] = field(default=WithMemory, kw_only=True)  # Real sites keep their own.

    @cached_property
    def rule(self) -> Rule:
        return self.chosen_rule or as_rule(self.method.aggregator)

    def init(self) -> RunState:
        """Also traces the rule on the shapes of the uploads, so that its mistakes show before training."""
        state = RunState(0, self.method.init(), None, initial_memory(self.method))
        if self.method.federation.train.mixstyle:
            require_tokens_to_mix(self.method.federation, self.round_shapes().training)
        if self.method.weighs_clients_itself and self.chosen_rule and not self.chosen_rule.on_client:
            raise C2PromptError(
                f"{self.method.settings.name} weighs its clients itself, and a rule that mixes their uploads would "
                "undo that. Unset aggregator.rule, or use one that changes only a client's own upload, such as clip."
            )
        if self.chosen_rule is None and self.rule.init is no_state and self.rule._recipe:
            return state
        uploads = None
        try:
            uploads = (shapes := self.round_shapes()).uploads
            rule_state = aggregation.initial_state(self.rule, uploads)
            jax.tree.map(np.asarray, rule_state)  # As a checkpoint will.
            jax.eval_shape(partial(aggregation.apply, self.rule), uploads, rule_state, jax.random.key(0))
        except C2PromptError:
            raise
        except Exception as error:
            raise C2PromptError(_explain(error, uploads)) from error
        if not (self.rule.memories and shapes.training):
            return state._replace(rule=rule_state)
        entries = blank_entries(self.rule, shapes.training.params)
        clients = state.clients | {RULE_ENTRY + name: entry for name, entry in entries.items()}
        return state._replace(rule=(rule_state, blank_means(self.rule, entries)), clients=clients)

    def round_shapes(self, number: int = 0) -> RoundShapes:
        state, now, shapes = self.method.init(), self.timeline.round(number), ShapesBackend(self.method.federation)
        recorder = Recorder(WithMemory(shapes, initial_memory(self.method)))
        healthy = replace(self, participation=FederationSettings())
        uploads = healthy._train(state, now, now.active, recorder, Journal())[1]
        if not recorder.results and (self.rule.requests or self.rule.penalties):
            raise C2PromptError('This rule reaches into local training, but the method has none called "training".')
        return RoundShapes(uploads, Record.of(state, recorder.results), shapes.requests)

    def play(self, state: RunState, backend: Backend, journal: Journal) -> tuple[RunState, Outcome]:
        now = self.timeline.round(state.rounds_done)
        return self.exchange(state if now.in_phase else self.change_phase(state, backend, journal), backend, journal)

    def change_phase(self, state: RunState, backend: Backend, journal: Journal) -> RunState:
        """Ends the last phase, if there was one, and starts the next."""
        number, method_state, memory = state.rounds_done, state.method, self.with_memory(backend, state.clients)
        clients_in = partial(self.all_clients, memory, journal)
        if number and (before := self.timeline.round(number - 1)).active.any():
            method_state = self.method.end_phase(method_state, before, clients_in(before))
        if (now := self.timeline.round(number)).active.any():
            method_state = self.method.start_phase(method_state, now, clients_in(now))
        require_finite(method_state, "The server's state at the start of the phase", number)
        return state._replace(method=method_state, clients=memory.entries)

    def exchange(
        self, state: RunState, backend: Backend, journal: Journal, replayed: Record | None = None
    ) -> tuple[RunState, Outcome]:
        """Local training and aggregation. With a record to replay, nobody trains."""
        number, seed = state.rounds_done, self.method.federation.seed
        now = self.timeline.round(number)
        sampled, delivering = attendance(self.participation, seed, number, now.active)
        if not sampled.any():
            return state._replace(rounds_done=number + 1), Outcome()
        now, memory = now._replace(active=sampled), self.with_memory(backend, state.clients)
        recorder = Recorder(memory, replayed)
        rule_state, means = state.rule if self.rule.memories else (state.rule, {})
        of_rule = RuleMemory(self.rule, means, delivering, int(self.timeline.round(number).active.sum()))
        method_state, uploads, left_out = self._train(state.method, now, delivering, recorder, journal, of_rule)
        uploads = only_arrived(uploads, delivering & ~left_out)
        require_finite((uploads.prompts, uploads.heads, uploads.statistics), "What the clients trained", number)
        record = Record.of(state.method, recorder.results)
        outcome = Outcome(uploads, uploads, {}, np.flatnonzero(left_out).tolist(), record, state.clients)
        if uploads.active.any():
            key = jax.random.fold_in(jax.random.key(np.uint32(seed)), number)
            outcome.result, rule_state, outcome.diagnostics = _apply(
                self.rule, replayed is not None, uploads, rule_state, key
            )
            require_finite(outcome.result.prompts, "The result of the aggregator", number)
            require_finite({"heads": outcome.result.heads, "state": rule_state}, "The result of the aggregator", number)
            method_state = self.method.commit(method_state, now, outcome.result)
        if now.in_phase == self.timeline.rounds_per_phase - 1:
            whole = self.timeline.round(number)
            method_state = self.method.before_testing(method_state, whole, self.all_clients(memory, journal, whole))
        require_finite(method_state, "The server's state", number)
        rule_state = (rule_state, of_rule.means) if self.rule.memories else rule_state
        return RunState(number + 1, method_state, rule_state, memory.entries), outcome

    def all_clients(self, backend: Backend, journal: Journal, now: Round) -> Clients:
        """Outside a round's training, no client is sampled, drops out or is faulty."""
        everyone = np.ones(self.timeline.clients, bool)
        return Clients(Metered(backend, journal, self.rule, everyone), self.method.federation, now)

    def _train(
        self,
        state: PyTree,
        now: Round,
        delivering: np.ndarray,
        backend: Backend,
        journal: Journal,
        memory: RuleMemory | None = None,
    ) -> tuple[PyTree, Uploads, np.ndarray]:
        """The method's state, its uploads as the rule is to see them, and the clients whose uploads are not finite."""
        federation, settings = self.method.federation, self.participation
        with_rule = WithRule(backend, self.rule, self.chosen_rule is None, federation, memory)
        with_faults = WithFaults(with_rule, settings, delivering)
        newcomers = first_sampled(settings, federation.seed, now, self.timeline.round(now.number).active)
        clients = Clients(
            WithMixStyle(Metered(with_faults, journal, self.rule, newcomers), federation), federation, now
        )
        state, uploads = self.method.train(state, now, clients)
        uploads = uploads._replace(
            histograms=uploads.histograms if self.rule.reads_histograms else None,
            losses=None if federation.is_private else uploads.losses,
            statistics=_both(uploads.statistics, with_rule.statistics),
            previous_heads=_previous_heads(uploads, with_rule.previous_heads),
        )
        uploads = jax.tree.map(jnp.asarray, uploads)
        faulty = np.isin(range(len(delivering)), settings.scaled_clients + settings.broken_clients) & delivering
        not_finite = faulty & ~np.asarray(_finite_rows(uploads)) if faulty.any() else faulty
        return state, uploads, not_finite | with_faults.left_out


def _both(of_method: dict[str, PyTree] | None, of_rule: dict[str, PyTree] | None) -> dict[str, PyTree] | None:
    if of_method is None or of_rule is None:
        return of_rule if of_method is None else of_method
    if shared := of_method.keys() & of_rule.keys():
        raise C2PromptError(f"The method and the rule both have statistics named {min(shared)!r}. Rename one.")
    return of_method | of_rule


def _previous_heads(uploads: Uploads, as_sent: PyTree) -> PyTree:
    """The method's own, or else the heads that its clients were sent."""
    return as_sent if uploads.previous_heads is None and uploads.heads is not None else uploads.previous_heads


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
def only_arrived(uploads: Uploads, arrived: Array) -> Uploads:
    """The server has nothing of a client whose upload did not arrive."""
    own = {name: getattr(uploads, name) for name in ("histograms", "class_counts", "heads", "losses", "statistics")}
    blank = jax.tree.map(jnp.zeros_like, own)
    unchanged = {} if uploads.previous_heads is None else {"heads": uploads.previous_heads}
    own = where_rows(arrived, own, blank | unchanged)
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
