"""The server's program: an ordinary run, whose clients are real sites. It opens no image."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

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
from c2prompt_jax.deployment import rehearsal
from c2prompt_jax.deployment.options import RunOptions
from c2prompt_jax.deployment.planning import declared_data, roster_of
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

_RECONNECTING_SECONDS = 60  # SuperNodes try a SuperLink that was down at least every 20 s.


def serve(link: Link, settings: Settings, options: RunOptions) -> Result:
    rehearsal.check_settings(settings, options.secure_aggregation)
    return run_engine(partial(_assemble, link, options), settings, options.workdir)


def _assemble(
    link: Link, options: RunOptions, settings: Settings, origin: Origin | None, stored: Mapping[str, Any] | None
) -> "SitesEngine":
    if any(manifest and "sites" not in manifest for manifest in (stored, origin and origin.manifest)):
        raise C2PromptError("That run was a simulation, so real sites cannot resume or continue it.")
    if origin and settings.backbone.name != origin.manifest["config"]["backbone"]["name"]:
        raise C2PromptError("A run at real sites cannot move to another backbone. Keep backbone.name.")
    use_compilation_cache(settings.runtime)
    pins, lineage = inheritance(settings, origin, stored)
    stages, weights = stages_of(settings, lineage), checked_weights(settings, pins)
    directory = Directory(link, terms_of(settings, weights, options.secure_aggregation))
    if stored:
        roster = Roster.from_dict(stored["sites"])
    else:
        say(f"Waiting for {options.sites} sites to declare their classes and counts.")
        earlier = Roster.from_dict(origin.manifest["sites"]) if origin else None
        roster = roster_of(directory.enrol(options.sites, options.timeout), earlier)
    experiment = experiment_on(declared_data(roster, stages), settings, weights, pins, lineage)
    return SitesEngine(experiment, origin, directory, options)


class SitesEngine(Engine):
    with_memory: ClassVar[type[WithMemory]] = MemoryAtSites

    def __init__(
        self, experiment: Experiment, origin: Origin | None, directory: Directory, options: RunOptions
    ) -> None:
        super().__init__(experiment, origin)
        assert isinstance(experiment.data, DeclaredData)
        self._data, self._options, orders = (
            experiment.data,
            options,
            rehearsal.orders_of(self, options.secure_aggregation),
        )
        rehearsal.rehearse(self, orders, experiment.lineage.origin["round"] if experiment.lineage.origin else 0)
        tests = experiment.settings.evaluation.test
        self._sites = SitesBackend(directory, self._data, orders, Versions(self._data.roster.key), tests)
        self._patience = 0.0 if directory.nodes else min(options.timeout, _RECONNECTING_SECONDS)

    def blank_state(self) -> RunState:
        return super().blank_state()._replace(clients=no_versions(self.timeline.clients))

    def round(self, state: RunState, on_progress: OnProgress | None = None) -> tuple[RunState, RoundLog]:
        self._sites.versions.start_round(state.clients)
        attendance = self._call_roll()
        next_state, log = super().round(state, on_progress)
        self._require_answers(attendance, f"round {state.rounds_done}")
        # In a private run, either would tell which sites were sampled.
        details = {} if self.federation.is_private else self._describe(attendance, f"round {state.rounds_done}")
        next_state = next_state._replace(clients=self._sites.versions.entries)
        return next_state, replace(log, summary=log.summary | {"sites": details})

    def evaluation(
        self, state: RunState, on_progress: OnProgress | None = None, split: str | None = None
    ) -> Evaluation:
        attendance, occasion = self._call_roll(), f"the test after round {state.rounds_done - 1}"
        evaluation = super().evaluation(state, on_progress, split)
        self._require_answers(attendance, occasion)
        evaluation.scores["test"]["sites"] = self._describe(attendance, occasion)
        return evaluation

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

    def _call_roll(self) -> Attendance:
        self._sites.directory.look_for(self._data.site_names, self._patience)
        self._sites.attendance, self._patience = Attendance(), 0.0
        return self._sites.attendance

    def _require_answers(self, attendance: Attendance, occasion: str) -> None:
        """Without this, a lost network would use up the run's rounds."""
        if attendance.absent and not attendance.answers:
            reasons = (f"{name}: {reason}." for name, reason in self._absent(attendance).items())
            raise C2PromptError(
                "\n  ".join([f"No site answered in {occasion}. The same command resumes there.", *reasons])
            )

    def _describe(self, attendance: Attendance, occasion: str) -> dict[str, Any]:
        for name, reason in self._absent(attendance).items():
            note(f"Site {name} was left out of {occasion}: {reason}.")
        return {
            "absent": self._absent(attendance),
            "bytes_up": attendance.bytes_up,
            "bytes_down": attendance.bytes_down,
        }

    def _absent(self, attendance: Attendance) -> dict[str, str]:
        return {self._data.site_names[site]: reason for site, reason in sorted(attendance.absent.items())}
