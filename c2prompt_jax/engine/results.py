"""What a run reports: `results.json`, and the same in Python."""

import platform
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from c2prompt_jax.engine.evaluation import Score
from c2prompt_jax.engine.timeline import Timeline
from c2prompt_jax.metrics import CONVENTIONS, summarize
from c2prompt_jax.version import __version__

if TYPE_CHECKING:
    from c2prompt_jax.engine.simulation import Simulation

FORMAT = 1
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


@dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        report: Everything in `results.json`.
        workdir: Where that file is, if the run had a work directory.
    """

    report: dict[str, Any] = field(repr=False)
    workdir: Path | None = None

    @property
    def accuracy(self) -> np.ndarray:
        """Percent after each phase, [phase, task], with NaN before a task starts."""
        return np.array(self.report["accuracy"], float)

    @property
    def metrics(self) -> dict[str, dict[str, float | None]]:
        """`metrics["defined"]` and `metrics["published"]`, each as `metrics.summarize` gives it."""
        return dict(self.report["metrics"])


@dataclass
class History:
    """What has been measured so far. It is saved with every checkpoint."""

    scores: list[dict[str, Score]] = field(default_factory=list)  # By phase.
    rounds: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    log_bytes: int = 0

    def spent(self, activity: str, seconds: float) -> None:
        self.seconds[activity] = self.seconds.get(activity, 0.0) + seconds


def build_report(
    simulation: "Simulation",
    history: History,
    references: dict[str, Any] | None,
    rule: dict[str, str] | None,
    notes: list[str],
) -> dict[str, Any]:
    experiment, timeline = simulation.experiment, simulation.timeline
    test = _section(history, "test", timeline, references)
    assert test is not None
    return {
        "format": FORMAT,
        "config": experiment.settings.to_dict(),
        **test,
        "client_metrics": _client_metrics(np.array(test["accuracy"], float), timeline),
        "validation": _section(history, "validation", timeline),
        "references": references,
        "class_names": timeline.class_names,
        "tasks": [asdict(task) for task in timeline.tasks],
        "bytes": {way: sum(entry[f"bytes_{way}"] for entry in history.rounds) for way in ("up", "down")},
        "rounds": history.rounds,
        "timings": {**history.seconds, "total": sum(history.seconds.values())},
        "notes": notes,
        "provenance": {
            "versions": {"c2prompt_jax": __version__, "python": platform.python_version()}
            | {name: metadata.version(name) for name in _LIBRARIES},
            "devices": [device.device_kind for device in simulation.execution.devices.mesh.devices.flat],
            "precision": simulation.execution.precision,
            "weights_revision": experiment.weights.revision,
            "weights_fingerprint": experiment.weights.fingerprint,
            "data_fingerprint": experiment.data.fingerprint,
            "aggregator": rule,
        },
    }


def _section(
    history: History, name: str, timeline: Timeline, references: dict[str, Any] | None = None
) -> dict[str, Any] | None:
    if name not in history.scores[-1]:
        return None
    by_phase = {
        key: [scores[name][key] for scores in history.scores]
        for key in ("accuracy", "balanced_accuracy", "pooled_accuracy")
    }
    alone = dict.fromkeys(CONVENTIONS)
    if references:
        for convention, rounds in ("defined", "all_rounds"), ("published", "one_round"):
            alone[convention] = [references[rounds]] * timeline.phases
    metrics = {
        convention: summarize(
            by_phase["accuracy"], timeline.first_phases, timeline.last_phases, alone[convention], convention
        )
        for convention in CONVENTIONS
    }
    section = {**by_phase, "metrics": metrics, "recall": history.scores[-1][name]["recall"]}
    return (
        section
        if name.endswith("_task_free")
        else section | {"task_free": _section(history, f"{name}_task_free", timeline)}
    )


def _client_metrics(accuracy: np.ndarray, timeline: Timeline) -> list[dict[str, float | None]]:
    """ACC and FGT over each client's own tasks."""
    tasks_of: list[list[int]] = [[] for _ in range(timeline.clients)]
    for index, task in enumerate(timeline.tasks):
        for client in task.clients:
            tasks_of[client].append(index)
    by_client = [summarize(accuracy[:, own], timeline.first_phases[own], timeline.last_phases[own]) for own in tasks_of]
    return [{name: metrics[name] for name in ("acc", "fgt")} for metrics in by_client]
