"""Tries rules on a round that a run recorded, without training it again."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from c2prompt_jax.aggregation import Rule, Uploads, keep_own
from c2prompt_jax.aggregation.interface import Aggregator, as_rule
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.base.arrays import PyTree, flatten_from
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import plain_failures
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import RuntimeSettings
from c2prompt_jax.config import resolve_stored
from c2prompt_jax.config.fingerprints import describe_method, require_same_owner
from c2prompt_jax.federation.modes import require_federated
from c2prompt_jax.federation.server import Outcome, only_arrived
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.inference.trained import TrainedModel
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import Data
from c2prompt_jax.store.results import plain
from c2prompt_jax.store.workdir import Workdir


@dataclass(frozen=True)
class Replay:
    """What a rule made of a recorded round.

    Attributes:
        split: "validation" if the run has such images, or else "test".
        accuracy: The mean of `by_task`.
        by_task: Accuracy in percent just after the aggregation, or None for a task that has not started.
        weights: The rule's diagnostic `weights` if it has one. Otherwise the [client, client] matrix that comes
            nearest, by least squares, to turning the uploads into its result.
        prompts: What the rule returned.
        diagnostics: Its other diagnostics.
    """

    split: str
    accuracy: float
    by_task: list[float | None]
    weights: np.ndarray = field(repr=False)
    prompts: PyTree = field(repr=False)
    diagnostics: dict[str, Any]


class Recording:
    """The rounds of a run with `runtime.record_uploads`. It needs the run's images, as `data` if they were given so.

    `data_path` says where they are, if they have moved.

    Attributes:
        rounds: Those that were recorded.
    """

    def __init__(
        self, workdir: str | os.PathLike[str], *, data: Data = None, data_path: str | os.PathLike[str] | None = None
    ) -> None:
        folder = Workdir(workdir)
        folder.require_manifest()
        self.rounds = sorted(folder.records.rounds())
        if not self.rounds:
            raise C2PromptError(f"{folder.path} has no recorded round. Run it afresh with runtime.record_uploads=true.")
        self._engine = engine_of_stored_run(folder, data, data_path)
        self._recorded = RecordedRounds(folder, self._engine)

    def uploads(self, round: int) -> Uploads:
        """As a plain function was given them in that round, or would have been."""
        uploads = self._recorded.exchange(replace(keep_own(), reads_histograms=True), round)[1].uploads
        assert uploads is not None
        return uploads

    def replay(self, aggregator: Aggregator | None, round: int) -> Replay:
        """Applies a rule, or with None the method's own, and tests the result. A rule's memory starts afresh."""
        rule = self._engine.server.rule if aggregator is None else replace(as_rule(aggregator))
        if rule.penalties:
            raise C2PromptError("This rule changes the clients' loss, so they must train again. Use c2prompt_jax.fork.")
        if rule.compares_uploads and self._engine.federation.is_private:
            raise C2PromptError("This rule reads single uploads, and a private run records only their noisy mean.")
        state, outcome = self._recorded.exchange(rule, round)
        assert outcome.uploads is not None and outcome.result is not None
        split = self._engine.evaluator.splits[-1]
        by_task = self._engine.evaluation(state, split=split).scores[split]["accuracy"]
        weights = outcome.diagnostics.pop("weights", None)
        weights = _fitted_weights(outcome.uploads, outcome.result) if weights is None else np.asarray(weights)
        return Replay(
            split,
            float(np.nanmean(np.array(by_task, float))),
            by_task,
            weights,
            outcome.result.prompts,
            plain(outcome.diagnostics),
        )


@dataclass(frozen=True)
class RecordedRounds:
    folder: Workdir
    engine: Engine

    def exchange(self, rule: Rule, number: int) -> tuple[RunState, Outcome]:
        if number not in (rounds := sorted(self.folder.records.rounds())):
            raise C2PromptError(f"Round {number!r} was not recorded. Choose from: {some(rounds, 20)}.")
        server, journal = replace(self.engine.server, chosen_rule=rule), Journal()
        with plain_failures():
            blank = server.init()
            stored = self.folder.records.read(number, server.round_shapes(int(number)).record, clients=blank.clients)
            state = RunState(int(number), stored.state.state, blank.rule, stored.clients)
            return server.exchange(state, self.engine.backend(journal), journal, stored.state)

    def single_upload_models(self, number: int) -> Callable[[int], TrainedModel | None]:
        """From a client to the model that the server would have if only that upload had arrived, where it did."""
        state, outcome = self.exchange(keep_own(), number)
        method, now = self.engine.server.method, self.engine.timeline.round(number)

        def model(client: int) -> TrainedModel | None:
            if not (outcome.record and outcome.uploads and outcome.uploads.active[client]):
                return None
            alone = only_arrived(outcome.uploads, np.arange(len(now.active)) == client)
            return self.engine.mode.models(state._replace(method=method.commit(outcome.record.state, now, alone)))[0]

        return model


def engine_of_stored_run(folder: Workdir, data: Data, data_path: str | os.PathLike[str] | None) -> Engine:
    """With the method's own rule, on the run's images and weights."""
    manifest = folder.require_manifest()
    require_same_owner(manifest)
    settings = resolve_stored(manifest["config"])
    require_federated([settings.federation.mode], "Replays and audits")
    if data_path is not None:
        settings = replace(settings, data=replace(settings.data, path=os.fspath(data_path)))
    if describe_method(settings.method.name) != manifest.get("method"):
        raise C2PromptError(f"The source of the method {settings.method.name} has changed since it was recorded.")
    runtime = RuntimeSettings(precision=settings.runtime.precision)
    with plain_failures():
        engine = Engine.assemble(replace(settings, runtime=runtime), data, stored=manifest)
    found = engine.experiment.data.fingerprint, engine.experiment.weights.fingerprint
    if found != (manifest["data"]["fingerprint"], manifest["weights"]["fingerprint"]):
        raise C2PromptError(f"The images or the weights are no longer those of {folder.path}.")
    return engine


def _fitted_weights(uploads: Uploads, result: Uploads) -> np.ndarray:
    active = np.asarray(uploads.active)
    before, after = (np.asarray(flatten_from(1, each.prompts), float)[active].T for each in (uploads, result))
    weights = np.eye(len(active))
    weights[np.ix_(active, active)] = np.linalg.lstsq(before, after)[0].T
    return weights
