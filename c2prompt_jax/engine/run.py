"""Runs an experiment from its config to its results, resuming if its work directory has a checkpoint."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax.aggregation import Aggregator
from c2prompt_jax.config import resolve
from c2prompt_jax.data.arrays import Arrays
from c2prompt_jax.engine import display
from c2prompt_jax.engine.clients import Journal
from c2prompt_jax.engine.experiment import prepare_experiment
from c2prompt_jax.engine.identity import identity_of, manifest_of
from c2prompt_jax.engine.machine import join_hosts, plain_failures, require_agreement, use_compilation_cache
from c2prompt_jax.engine.references import reference_servers, train_references
from c2prompt_jax.engine.results import History, Result, build_report
from c2prompt_jax.engine.simulation import RunState, Simulation
from c2prompt_jax.engine.workdir import Workdir
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.messages import audience, progress, say
from c2prompt_jax.settings import Settings

_TRAINING_SHARE = 0.9  # Of a round, on the progress bar.


def run(
    config: ConfigDict | Mapping[str, Any],
    workdir: str | os.PathLike[str] | None = None,
    aggregator: Aggregator | None = None,
    *,
    data: Arrays | None = None,
) -> Result:
    """Trains and tests a federation.

    Args:
        config: As `get_config` gives it.
        workdir: Where checkpoints, losses and `results.json` go. The same call resumes there, and a finished run
            returns its results. With None, nothing is kept.
        aggregator: A function from a round's `aggregation.Uploads` to new prompts of the shapes of `uploads.prompts`.
            It is jitted, and takes the place of the method's own aggregation.
        data: Images in memory, in the place of `data.name` and `data.path`.

    Raises:
        C2PromptError: With the cause and the remedy, for anything that the caller can put right.
    """
    settings = resolve(config)
    join_hosts(settings.runtime)
    if aggregator is not None and not callable(aggregator):
        raise C2PromptError(f"aggregator must be a function of the uploads, but is {aggregator!r}.")
    if data is not None:
        if not isinstance(data, Arrays):
            raise C2PromptError(f"data must be c2prompt_jax.Arrays(images, labels), but is a {type(data).__name__}.")
        settings = replace(settings, data=replace(settings.data, name="arrays", path=None))
    with (
        audience(settings.runtime.quiet or jax.process_index() != 0) as listening,
        plain_failures(),
        nullcontext() if workdir is None else Workdir(workdir) as folder,
    ):
        report = _report(settings, folder, aggregator, data, listening.notes)
        display.show_results(report)
        if folder:
            say(f"Results: {folder.results_file}")
    return Result(report, folder.path if folder else None)


def _report(
    settings: Settings, folder: Workdir | None, aggregator: Aggregator | None, data: Arrays | None, notes: list[str]
) -> dict[str, Any]:
    started = time.monotonic()
    stored = folder.manifest() if folder else None
    settings = folder.reconcile(settings) if folder else settings
    same_name = stored and stored["config"]["backbone"]["name"] == settings.backbone.name
    use_compilation_cache(settings.runtime)
    experiment = prepare_experiment(settings, data, stored["weights"]["revision"] if stored and same_name else None)
    manifest = manifest_of(experiment, aggregator)
    simulation = Simulation(experiment, aggregator)
    alone = reference_servers(simulation) if settings.evaluation.references else None
    require_agreement("their experiment", [identity_of(manifest), {**vars(simulation.execution), "devices": None}])
    if folder:
        folder.claim(settings, manifest)
    finished = folder.results() if folder and stored else None
    require_agreement("what their work directory holds", [finished is None, folder and folder.checkpoints.rounds()])
    if finished and (finished["references"] or not alone):
        say("This run has finished.")
        return finished

    display.show_plan(experiment, simulation.execution)
    state, history = simulation.init(), History()
    if folder and (restored := folder.checkpoints.restore(state.method)):
        state, history = RunState(restored.rounds_done, restored.state), History(**restored.record)
        say(f"Resuming after {state.rounds_done} of {simulation.timeline.rounds} rounds.")
    history.spent("preparation", time.monotonic() - started)
    _train(simulation, state, history, folder)

    def publish(references: dict[str, Any] | None) -> dict[str, Any]:
        as_json = json.dumps(build_report(simulation, history, references, manifest["aggregator"], notes))
        report: dict[str, Any] = json.loads(as_json)
        if folder:
            folder.write_results(report)
        return report

    report = publish(None)  # Already now, so that a failure among the references costs nothing else.
    if not alone:
        return report
    with _timed(history, "references"):
        references = train_references(simulation, alone, folder.reference_checkpoints if folder else None)
    return publish(references)


def _train(simulation: Simulation, state: RunState, history: History, folder: Workdir | None) -> None:
    rounds, first, finish_times = simulation.timeline.rounds, state.rounds_done, []
    with progress("Training", rounds, first) as report:
        for number in range(first, rounds):
            state = _round(simulation, state, history, folder, report)
            finish_times.append(time.monotonic())
            # The first round is no guide, since it compiles.
            left = np.diff(finish_times).mean() * (rounds - number - 1) if first < number < rounds - 1 else None
            display.show_round(history.rounds[-1], rounds, left)
            if state.rounds_done % simulation.timeline.rounds_per_phase == 0:
                display.show_phase(len(history.scores) - 1, history.scores[-1])


def _round(
    simulation: Simulation, state: RunState, history: History, folder: Workdir | None, report: Callable[..., None]
) -> RunState:
    """Trains, tests if a phase ends, and only then saves, so that a checkpoint never holds a state that fails."""
    number, started = state.rounds_done, time.monotonic()
    journal = Journal(
        lambda purpose, share: report(
            number + _TRAINING_SHARE * share * (purpose == "training"), f"Round {number}: {purpose}"
        )
    )
    with _timed(history, "training"):
        state = simulation.round(state, journal)
    losses = [loss for entry in journal.losses if entry["purpose"] == "training" for loss in entry["loss"]]
    history.rounds.append(
        {
            "round": number,
            "loss": float(np.mean(losses)) if losses else None,
            "seconds": time.monotonic() - started,
            "seconds_by_purpose": journal.seconds,
            "bytes_up": journal.bytes_up,
            "bytes_down": journal.bytes_down,
            "diagnostics": journal.diagnostics,
        }
    )
    if state.rounds_done % simulation.timeline.rounds_per_phase == 0:
        with _timed(history, "testing"):
            history.scores.append(
                simulation.evaluate(
                    state,
                    lambda share: report(
                        number + _TRAINING_SHARE + (1 - _TRAINING_SHARE) * share, f"Round {number}: testing"
                    ),
                )
            )
    if folder:
        with _timed(history, "saving"):
            history.log_bytes = folder.log_losses(journal.losses, history.log_bytes)
            folder.checkpoints.save(state.rounds_done, state.method, asdict(history))
    return state


@contextmanager
def _timed(history: History, activity: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    history.spent(activity, time.monotonic() - started)
