"""The server's program: an ordinary run, whose clients are real sites. It opens no image."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import MemoryAtSites, WithMemory
from c2prompt_jax.backends.sites.backend import Attendance, SitesBackend
from c2prompt_jax.backends.sites.declared_data import DeclaredData
from c2prompt_jax.backends.sites.directory import Directory
from c2prompt_jax.backends.sites.link import Link
from c2prompt_jax.backends.sites.roster import Roster
from c2prompt_jax.backends.sites.versions import Versions, no_versions
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import use_compilation_cache
from c2prompt_jax.base.messages import note, say
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.config import flatten
from c2prompt_jax.deployment import rehearsal
from c2prompt_jax.deployment.options import RunOptions
from c2prompt_jax.deployment.planning import declared_data, roster_of
from c2prompt_jax.deployment.releases import ReleasedOnce
from c2prompt_jax.deployment.terms import terms_of
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.inference.scores import Evaluation
from c2prompt_jax.methods.requests import Backend
from c2prompt_jax.runner import display
from c2prompt_jax.runner.engine import Engine, OnProgress, RoundLog
from c2prompt_jax.runner.experiment import Experiment, checked_weights, experiment_on, stages_of
from c2prompt_jax.runner.origin import Origin, inheritance
from c2prompt_jax.runner.results import Result
from c2prompt_jax.runner.run import run_engine
from c2prompt_jax.store.results import History
from c2prompt_jax.store.workdir import Workdir

# The sites split their old phases anew for every message, and have only the run's own backbone.
_KEPT_BY_A_CONTINUATION = "backbone.name", "data.split_seed", "data.test_share", "data.validation_share", "data.exclude"
_RECONNECTING_SECONDS = 60  # SuperNodes try a SuperLink that was down at least every 20 s.


def serve(link: Link, settings: Settings, options: RunOptions) -> Result:
    rehearsal.check_settings(settings, options.secure_aggregation)
    return run_engine(partial(_assemble, link, options), settings, options.workdir)


def _assemble(
    link: Link, options: RunOptions, settings: Settings, origin: Origin | None, stored: Mapping[str, Any] | None
) -> "SitesEngine":
    for manifest in filter(None, (stored, origin.manifest if origin else None)):
        _require_same_federation(manifest, settings, options)
    use_compilation_cache(settings.runtime)
    pins, lineage = inheritance(settings, origin, stored)
    stages, weights = stages_of(settings, lineage), checked_weights(settings, pins)
    directory = Directory(link, terms_of(settings, weights, options.secure_aggregation))
    if stored:
        roster = Roster.from_dict(stored["sites"])
    else:
        say(f"Waiting for {options.sites} sites to declare their classes and counts.")
        earlier = Roster.from_dict(origin.manifest["sites"]) if origin else None
        roster = roster_of(directory.enrol(options.sites, options.timeout), earlier, options.secure_aggregation)
    experiment = experiment_on(declared_data(roster, stages), settings, weights, pins, lineage)
    return SitesEngine(experiment, origin, directory, options)


def _require_same_federation(manifest: Mapping[str, Any], settings: Settings, options: RunOptions) -> None:
    if "sites" not in manifest:
        raise C2PromptError("That run was a simulation, so real sites cannot resume or continue it.")
    if (was_secure := manifest["sites"]["secure_aggregation"]) != options.secure_aggregation:
        raise C2PromptError(f"That run had secure-aggregation={str(was_secure).lower()}. Keep it, or start a new run.")
    if settings.origin.workdir:
        now, then = flatten(settings.to_dict()), flatten(manifest["config"])
        for name in (name for name in _KEPT_BY_A_CONTINUATION if now[name] != then[name]):
            raise C2PromptError(f"{name} was {then[name]!r} in the earlier run, and real sites cannot change it.")


class SitesEngine(Engine):
    with_memory: ClassVar[type[WithMemory]] = MemoryAtSites

    def __init__(
        self, experiment: Experiment, origin: Origin | None, directory: Directory, options: RunOptions
    ) -> None:
        super().__init__(experiment, origin)
        assert isinstance(experiment.data, DeclaredData)
        self._data, self._options = experiment.data, options
        first_round = experiment.lineage.origin["round"] if experiment.lineage.origin else 0
        orders = rehearsal.rehearse(self, rehearsal.orders_of(self, options.secure_aggregation), first_round)
        tests = experiment.settings.evaluation.test
        self._sites = SitesBackend(directory, self._data, orders, Versions(self._data.roster.key), tests)

    def blank_state(self) -> RunState:
        return super().blank_state()._replace(clients=no_versions(self.timeline.clients))

    def round(self, state: RunState, on_progress: OnProgress | None = None) -> tuple[RunState, RoundLog]:
        self._sites.versions.start_round(state.clients)
        self._now = now = self.timeline.round(state.rounds_done)
        attendance = self._call_roll(waits=not now.in_phase)  # What a phase's start asks for is asked only once.
        next_state, log = super().round(state, on_progress)
        self._require_answers()
        details = {} if self._samples_secretly else self._describe(attendance, f"round {now.number}")
        if details and attendance.absent and not now.in_phase:
            note("A site that misses a phase's first round also misses any statistics that are gathered only then.")
        next_state = next_state._replace(clients=self._sites.versions.entries)
        return next_state, replace(log, summary=log.summary | {"sites": details})

    def evaluation(
        self, state: RunState, on_progress: OnProgress | None = None, split: str | None = None
    ) -> Evaluation:
        attendance, occasion = self._call_roll(waits=True), f"the test after round {state.rounds_done - 1}"
        evaluation = super().evaluation(state, on_progress, split)
        if evaluation.scores["test" if self._sites.tests else "validation"]["pooled_accuracy"] is None:
            raise self._nobody_answered(attendance, occasion)
        evaluation.scores["test"]["sites"] = self._describe(attendance, occasion)
        return evaluation

    def backend(self, journal: Journal) -> Backend:
        if not self.federation.is_private:
            return super().backend(journal)
        on_shapes = self.guarded(rehearsal.Rehearsal(self._sites.orders))
        stored = Workdir(self._options.workdir).releases
        return ReleasedOnce(super().backend(journal), on_shapes, stored, self._require_answers)

    def clients(self, journal: Journal) -> Backend:
        self._sites.journal = journal
        return self._sites

    def fill_features(self, first_phase: int = 0) -> int:
        return 0

    def show_plan(self) -> None:
        for client, name in enumerate(self._data.site_names):
            role = f"client {client}" if client < self.timeline.clients else "not training"
            say(f"Site {name}: {role}, on {self._data.roster.hardware[name]}")
        if self._options.secure_aggregation:
            say("Secure aggregation: the server sees only sums over sites, and no losses.")
        display.show_plan(self.experiment)

    def hardware(self) -> dict[str, Any]:
        """Each site chooses its own attention."""
        devices, precisions = zip(
            *(each.rpartition(", ")[::2] for each in self._data.roster.hardware.values()), strict=True
        )
        return {"devices": list(devices), "precision": " and ".join(sorted(set(precisions))), "attention": None}

    def sites_report(self, history: History) -> dict[str, Any]:
        return {
            "names": self._data.site_names,
            "secure_aggregation": self._options.secure_aggregation,
            "tests": [scores["test"]["sites"] for scores in history.scores],
        }

    def _plan_execution(self) -> None:
        """The sites plan their own."""

    @property
    def _samples_secretly(self) -> bool:
        """Then who was absent, and how many bytes were sent, would tell which sites were drawn."""
        return self.federation.is_private and self.experiment.settings.privacy.sample_rate < 1

    def _call_roll(self, waits: bool) -> Attendance:
        """A server that has just started always waits for its sites."""
        directory, patience = self._sites.directory, min(self._options.timeout, _RECONNECTING_SECONDS)
        directory.look_for(self._data.site_names, patience if waits or not directory.nodes else 0.0)
        self._sites.attendance = Attendance()
        return self._sites.attendance

    def _require_answers(self) -> None:
        """Stops once every site of the round is lost, since a lost network would otherwise use up the run's rounds."""
        attendance, names, nodes = self._sites.attendance, self._data.site_names, self._sites.directory.nodes
        is_lost = [site in attendance.absent or names[site] not in nodes for site in np.flatnonzero(self._now.active)]
        if attendance.absent and all(is_lost):
            raise self._nobody_answered(attendance, f"round {self._now.number}")

    def _nobody_answered(self, attendance: Attendance, occasion: str) -> C2PromptError:
        reasons = (
            [] if self._samples_secretly else [f"{name}: {why}." for name, why in self._absent(attendance).items()]
        )
        return C2PromptError(
            "\n  ".join([f"No site answered in {occasion}. The same command resumes there.", *reasons])
        )

    def _describe(self, attendance: Attendance, occasion: str) -> dict[str, Any]:
        absent = self._absent(attendance)
        for name, reason in absent.items():
            note(f"Site {name} was left out of {occasion}: {reason}.")
        return {"absent": absent, "bytes_up": attendance.bytes_up, "bytes_down": attendance.bytes_down}

    def _absent(self, attendance: Attendance) -> dict[str, str]:
        """A site's own words may depend on its images."""
        return {
            self._data.site_names[site]: "it gave no usable answer" if self.federation.is_private else reason
            for site, reason in sorted(attendance.absent.items())
        }
