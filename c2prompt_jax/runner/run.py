"""Runs an experiment from its config to its results, resuming if its work directory has a checkpoint."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax.aggregation.interface import Aggregator
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import join_hosts, plain_failures, require_agreement
from c2prompt_jax.base.messages import audience, note, progress, say, some
from c2prompt_jax.base.settings import RuntimeSettings, Settings
from c2prompt_jax.config import as_trusted
from c2prompt_jax.config.fingerprints import require_same_owner
from c2prompt_jax.federation.server import Outcome
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.methods.requests import is_averaged
from c2prompt_jax.runner import display
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import Data, settings_for
from c2prompt_jax.runner.origin import Origin
from c2prompt_jax.runner.references import reference_servers, train_references
from c2prompt_jax.runner.results import Result, build_report
from c2prompt_jax.runner.tracking import Callback, check_trackers, scalars_of, tracking
from c2prompt_jax.store.checkpoints import try_saving
from c2prompt_jax.store.identity import identity_of, manifest_of
from c2prompt_jax.store.predictions import write_predictions
from c2prompt_jax.store.results import History, rounded
from c2prompt_jax.store.workdir import Workdir

Assemble = Callable[..., Engine]  # As `Engine.assemble`, without `data`.

_TRAINING_SHARE = 0.9  # Of a round, on the progress bar.


def run(
    config: ConfigDict | Mapping[str, Any],
    workdir: str | os.PathLike[str] | None = None,
    aggregator: Aggregator | None = None,
    *,
    data: Data = None,
    callback: Callback | None = None,
) -> Result:
    """Trains and tests a federation.

    Args:
        config: As `get_config` gives it.
        workdir: Where checkpoints, losses and `results.json` go. The same call resumes there, and a finished run
            returns its results. With None, nothing is kept.
        aggregator: An `aggregation.Rule`, or a function from a round's `aggregation.Uploads` to new prompts of the
            shapes of `uploads.prompts`. It is jitted, and takes the place of the method's and the config's rule.
        data: Images in memory, in the place of `data.name` and `data.path`. A run that continues others may take
            a list with an entry for each, the earliest first.
        callback: Called after each round has been saved, with its number and a flat dict of its figures.

    Raises:
        C2PromptError: With the cause and the remedy, for anything that the caller can put right.
    """
    settings = settings_for(config, aggregator, data)
    return run_engine(partial(Engine.assemble, data=data), settings, workdir, callback)


def run_engine(
    assemble: Assemble, settings: Settings, workdir: str | os.PathLike[str] | None, callback: Callback | None = None
) -> Result:
    for name in ("record_uploads", "keep_rounds", "tensorboard", "wandb"):
        if workdir is None and getattr(settings.runtime, name):
            raise C2PromptError(f"runtime.{name} needs a work directory.")
    if not callable(callback or print):
        raise C2PromptError(f"callback must be a function of a round's number and figures, but is {callback!r}.")
    check_trackers(settings.runtime)
    join_hosts(settings.runtime)
    with (
        audience(settings.runtime.quiet or jax.process_index() != 0) as listening,
        plain_failures(),
        nullcontext() if workdir is None else Workdir(workdir) as folder,
    ):
        report = _report(assemble, settings, folder, callback, listening.notes)
        display.show_results(report)
        if folder:
            say(f"Results: {folder.results_file}")
    return Result(report, folder.path if folder else None)


def fork(
    source: str | os.PathLike[str],
    round: int,
    workdir: str | os.PathLike[str] | None = None,
    aggregator: Aggregator | None = None,
    *,
    data: Data = None,
) -> Result:
    """Plays the run in `source` from the start of `round` on, under another rule or, with None, the method's own.

    That run must have had the round in `runtime.keep_rounds`. The other arguments are `run`'s.
    """
    require_same_owner(manifest := Workdir(source).require_manifest())
    origin = {"workdir": os.fspath(source), "round": round}
    return run(as_trusted(manifest["config"]) | {"origin": origin}, workdir, aggregator, data=data)


def _report(
    assemble: Assemble, settings: Settings, folder: Workdir | None, callback: Callback | None, notes: list[str]
) -> dict[str, Any]:
    started = time.monotonic()
    stored = folder.manifest() if folder else None
    settings = folder.reconcile(settings) if folder else settings
    has_state = bool(folder and folder.checkpoints.rounds())
    origin = Origin.of(settings, needs_state=not has_state)
    engine = assemble(settings, origin=origin, stored=stored)
    experiment = engine.experiment
    described = experiment.lineage, engine.rule_description, experiment.stable_slots, experiment.releases
    manifest = manifest_of(settings, experiment.weights, experiment.data, *described)
    if settings.runtime.record_uploads and any(map(is_averaged, engine.server.round_shapes().requests)):
        raise C2PromptError("This method averages its clients as they arrive, so runtime.record_uploads has no use.")
    alone = reference_servers(engine) if settings.evaluation.references else None
    state, history = (engine.blank_state(), History()) if has_state else engine.start()
    if jax.process_count() > 1:
        require_agreement("their experiment", [identity_of(manifest), {**vars(engine.execution), "devices": None}])
    if folder:
        folder.claim(settings, manifest)
    finished = folder.results() if folder and stored else None
    require_agreement("what their work directory holds", [finished is None, folder and folder.checkpoints.rounds()])
    if folder and experiment.releases:
        _refuse_second_release(folder, state, engine.rounds if finished else 0)
    if folder and (restored := folder.checkpoints.restore(state.method, state.rule, state.clients)):
        state = RunState(restored.rounds_done, restored.state, restored.memory, restored.clients)
        history = History(**restored.record)
    if finished and state.rounds_done < engine.rounds:
        say(
            "This run had finished, but its last checkpoint is damaged or gone, so the missing rounds are played again."
        )
    elif finished and (finished["references"] or not alone):
        say("This run has finished.")
        return finished

    engine.show_plan()
    if state.rounds_done:
        start = "Resuming" if has_state else f"Starting from {settings.origin.workdir},"
        say(f"{start} after {state.rounds_done} of {engine.rounds} rounds.")
    if folder and (state.rounds_done < engine.rounds or alone):
        try_saving(folder.path)
    history.spent("preparation", time.monotonic() - started)
    if state.rounds_done < engine.rounds and jax.process_count() == 1:  # Hosts compute their shares as they go.
        with _timed(history, "features"):
            engine.fill_features(state.rounds_done // engine.rounds_per_phase)
    with tracking(callback, settings, folder.path if folder else None, state.rounds_done) as track:
        state = _train(engine, state, history, folder, track)
    simulated = [entry for entry in history.rounds if "sites" not in entry]  # A real site's absence has its own note.
    if left_out := sorted({client for entry in simulated for client in entry.get("left_out", ())}):
        note(f"Uploads that were not finite were left out, of client {some(left_out)}. See `rounds` in the results.")
    if engine.mode.aggregates and all(entry.get("clients") == [] for entry in history.rounds):
        note("No client ever delivered an update, so nothing that they trained is in these scores. Check federation.*.")

    def publish(references: dict[str, Any] | None) -> dict[str, Any]:
        report: dict[str, Any] = json.loads(json.dumps(build_report(engine, state, history, references, notes)))
        if folder:
            folder.write_results(report)
        return report

    # Already now, so that a failure among the references costs nothing else.
    report = publish(finished["references"] if finished else None)
    if not alone or report["references"]:
        return report
    with _timed(history, "references"):
        references = train_references(engine, alone, folder.reference_checkpoints if folder else None)
    return publish(references)


def _refuse_second_release(folder: Workdir, blank: RunState, rounds_in_results: int) -> None:
    """Nothing of a round is written or shown before its checkpoint, so one that was killed has released nothing."""
    recorded = [number + 1 for number in folder.records.rounds()]
    if played := max([rounds_in_results, *recorded, *folder.kept.rounds(), *folder.checkpoints.rounds()]):
        try:
            folder.checkpoints.read(played, blank.method, blank.rule, blank.clients)
        except C2PromptError as error:
            raise C2PromptError(
                f"{error} Playing rounds again would spend more than privacy.epsilon, so restore it from a copy."
            ) from error


def _train(engine: Engine, state: RunState, history: History, folder: Workdir | None, track: Callback) -> RunState:
    rounds, first, finish_times = engine.rounds, state.rounds_done, []
    with progress("Training", rounds, first) as report:
        for number in range(first, rounds):
            state = _round(engine, state, history, folder, report)
            finish_times.append(time.monotonic())
            # The first round is no guide, since it compiles.
            left = np.diff(finish_times).mean() * (rounds - number - 1) if first < number < rounds - 1 else None
            display.show_round(history.rounds[-1], rounds, left)
            scores = {} if state.rounds_done % engine.rounds_per_phase else history.scores[-1]
            if scores:
                display.show_phase(len(history.scores) - 1, scores)
            track(number, scalars_of(history.rounds[-1], scores))
    return state


def _round(
    engine: Engine, state: RunState, history: History, folder: Workdir | None, report: Callable[..., None]
) -> RunState:
    """Trains, tests if a phase ends, and only then saves, so that a checkpoint never holds a state that fails."""
    number, started, runtime = state.rounds_done, time.monotonic(), engine.experiment.settings.runtime
    with _timed(history, "training"):
        state, log = engine.round(state, display.within_round(report, number, f"Round {number}", _TRAINING_SHARE))
    is_private = engine.federation.is_private  # Then a round's time would tell how many clients were sampled.
    history.rounds.append(log.summary | {"seconds": None if is_private else time.monotonic() - started})
    history.weights = None if log.weights is None else rounded(log.weights)

    def testing(purpose: str, share: float) -> None:
        report(number + _TRAINING_SHARE + (1 - _TRAINING_SHARE) * share, f"Round {number}: {purpose}")

    if state.rounds_done % engine.rounds_per_phase == 0:
        with _timed(history, "testing"):
            evaluation = engine.evaluation(state, testing)
        history.scores.append(evaluation.scores)
        is_last = state.rounds_done == engine.rounds
        if folder and is_last and evaluation.guesses and jax.process_index() == 0 and not is_private:
            with _timed(history, "saving"):
                write_predictions(folder.predictions_file, engine.experiment.data, evaluation.guesses)
    if folder:
        with _timed(history, "saving"):
            history.log_bytes = folder.log_losses(log.losses, history.log_bytes)
            _save(folder, runtime, state, history, log._outcome, checkpoint_first=is_private)
    return state


def _save(
    folder: Workdir,
    runtime: RuntimeSettings,
    state: RunState,
    history: History,
    outcome: Outcome,
    checkpoint_first: bool,
) -> None:
    """If the checkpoint comes last, no kill loses a record. If it comes first, no round is ever written twice."""
    whole = state.rounds_done, state.method, asdict(history), state.rule, state.clients
    if checkpoint_first:
        folder.checkpoints.save(*whole)
    if runtime.record_uploads and outcome.record:
        folder.records.save(state.rounds_done - 1, outcome.record, None, clients=outcome.recorded_memory)
    if state.rounds_done in runtime.keep_rounds:
        folder.kept.save(*whole)
    if not checkpoint_first:
        folder.checkpoints.save(*whole)


@contextmanager
def _timed(history: History, activity: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    history.spent(activity, time.monotonic() - started)
