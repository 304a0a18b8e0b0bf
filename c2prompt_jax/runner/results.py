"""What a run reports: `results.json`, and the same in Python."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from c2prompt_jax.backends.memory import initial_memory
from c2prompt_jax.backends.shapes import one_client
from c2prompt_jax.base.arrays import size_in_bytes
from c2prompt_jax.base.machine import versions
from c2prompt_jax.config.fingerprints import describe_method
from c2prompt_jax.equations.metrics import CONVENTIONS, summarize
from c2prompt_jax.federation.server import LARGEST_MATRIX, Server
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.privacy_report import privacy_report
from c2prompt_jax.scenarios.timeline import Timeline
from c2prompt_jax.store.results import FORMAT, History, rounded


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


def build_report(
    engine: Engine,
    state: RunState,
    history: History,
    references: dict[str, Any] | None,
    notes: list[str],
) -> dict[str, Any]:
    experiment, timeline = engine.experiment, engine.timeline
    test = _section(history, "test", timeline, references)
    assert test is not None
    sites = engine.sites_report(history)
    return {
        "format": FORMAT,
        "config": experiment.settings.to_dict(),
        "task_known": timeline.task_known,
        **test,
        "client_metrics": _client_metrics(history, np.array(test["accuracy"], float), timeline),
        "held_out": _held_out(engine, history),
        "validation": _section(history, "validation", timeline),
        "attack_success": _by_phase(history, "test", "attack_success"),
        "personal_models": engine.mode.method.has_client_models or engine.mode.personal_predictor(state) is not None,
        "references": references,
        "privacy": privacy_report(experiment),
        "sites": sites,
        "class_names": timeline.class_names,
        "tasks": [asdict(task) for task in timeline.tasks],
        "bytes": {way: sum(entry[f"bytes_{way}"] for entry in history.rounds) for way in ("up", "down")},
        "parameters": parameters_of(engine.server),
        "client_memory": client_memory_bytes(engine.server),
        "matrices": _matrices(engine, state, history),
        "rounds": history.rounds,
        "timings": {**history.seconds, "total": sum(history.seconds.values())},
        "notes": notes,
        "provenance": {
            "versions": versions(),
            **engine.hardware(),
            "weights_revision": experiment.weights.revision,
            "weights_fingerprint": experiment.weights.fingerprint,
            "data_fingerprint": experiment.data.fingerprint,
            "dataset": experiment.data.dataset,
            "own_sites": sites is not None or experiment.data.catalogue.sites is not None,
            "aggregator": engine.rule_description,
            "origin": experiment.lineage.origin,
            "method": describe_method(experiment.settings.method.name),
        },
    }


def _section(
    history: History, name: str, timeline: Timeline, references: dict[str, Any] | None = None
) -> dict[str, Any] | None:
    if name not in history.scores[-1]:
        return None
    # A run that this one continues had fewer tasks, and perhaps no such score.
    scores, absent = [scores.get(name, {}) for scores in history.scores], [None] * len(timeline.tasks)
    by_phase: dict[str, Any] = {
        key: [(score.get(key, []) + absent)[: len(absent)] for score in scores]
        for key in ("accuracy", "balanced_accuracy")
    } | {"pooled_accuracy": [score.get("pooled_accuracy") for score in scores]}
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
    if name.endswith(("_task_free", "_within_task")):
        return section
    section["client_accuracy"] = _client_accuracy(history.scores[-1][name].get("client_accuracy"))
    return section | {
        "novelty": _by_phase(history, name, "novelty"),
        "task_free": _section(history, f"{name}_task_free", timeline) if timeline.task_known else section,
        "within_task": _section(history, f"{name}_within_task", timeline),
    }


def _by_phase(history: History, split: str, name: str) -> list[Any] | None:
    """Of a score that most runs do not have."""
    found = [scores.get(split, {}).get(name) for scores in history.scores]
    return found if any(each is not None for each in found) else None


def _client_accuracy(by_client: list[float | None] | None) -> dict[str, Any] | None:
    known = [accuracy for accuracy in by_client or () if accuracy is not None]
    return {"by_client": by_client, "mean": float(np.mean(known)), "worst": min(known)} if known else None


def _client_metrics(history: History, accuracy: np.ndarray, timeline: Timeline) -> list[dict[str, float | None]]:
    """ACC and FGT over each client's own tasks, of the server's model or, for a client alone, of its own model."""
    spans_of: list[dict[int, list[int]]] = [{} for _ in range(timeline.clients)]
    for index, task in enumerate(timeline.tasks):
        for client, span in zip(task.clients, task.client_spans, strict=True):
            spans_of[client][index] = span

    def of_client(client: int, spans: dict[int, list[int]]) -> dict[str, float | None]:
        own = accuracy[:, list(spans)]
        if "by_client" in history.scores[-1]["test"]:
            by_phase = [scores["test"]["by_client"].get(str(client), {}) for scores in history.scores]
            own = np.array([[by_task.get(str(task)) for task in spans] for by_task in by_phase], float)
        metrics = summarize(own, *np.reshape(list(spans.values()), (-1, 2)).T)
        return {name: metrics[name] for name in ("acc", "fgt")}

    return [of_client(client, spans) for client, spans in enumerate(spans_of)]


def _held_out(engine: Engine, history: History) -> dict[str, Any] | None:
    data = engine.experiment.data
    if not len(data.plan.held_out):
        return None
    by_phase = [scores.get("held_out", {}) for scores in history.scores]  # An earlier run may have held out another.
    accuracy = [score["accuracy"] if score.get("name") == data.plan.held_out_name else None for score in by_phase]
    return {"name": data.plan.held_out_name, "images": len(data.plan.held_out), "accuracy": accuracy}


def parameters_of(server: Server) -> dict[str, int]:
    """How many values one client trains."""
    training = server.round_shapes().training
    counts = server.method.trained_parameters(one_client(training.params) if training else {})
    return counts | {"total": sum(counts.values())}


def client_memory_bytes(server: Server) -> dict[str, int]:
    """The room that each entry takes at one client."""
    entries = server.init().clients if server.rule.memories else initial_memory(server.method)
    return {name: size_in_bytes(one_client(entry)) for name, entry in entries.items()}


def _matrices(engine: Engine, state: RunState, history: History) -> dict[str, Any]:
    small = {
        name: rounded(matrix) for name, matrix in engine.mode.matrices(state).items() if len(matrix) <= LARGEST_MATRIX
    }
    return small | ({} if history.weights is None else {"W": history.weights})
