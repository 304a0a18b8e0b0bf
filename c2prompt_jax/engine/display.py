"""What a run prints: its plan, a line for each round and phase, and the closing table."""

from collections import Counter
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from c2prompt_jax.engine.evaluation import Score
from c2prompt_jax.engine.execution import Execution, image_steps
from c2prompt_jax.engine.experiment import Experiment
from c2prompt_jax.engine.timeline import Timeline
from c2prompt_jax.messages import duration, say, some

_TASKS_SHOWN = 15
_METRICS = {"avg": "Avg", "aia": "AIA", "fm": "FM", "ft": "FT", "bt": "BT", "ct": "CT", "fgt": "FGT"}


def show_plan(experiment: Experiment, execution: Execution) -> None:
    settings, plan, backbone = experiment.settings, experiment.data.plan, experiment.settings.backbone
    kinds = Counter(device.device_kind for device in execution.devices.mesh.devices.flat)
    devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    at_once = min(plan.clients, execution.lanes * execution.devices.rows)
    say(f"Devices: {devices}, in {execution.precision}, {at_once} of {plan.clients} clients at a time")
    say(f"Method: {settings.method.name} on {backbone.name} at {backbone.image_size} px, seed {settings.seed}")
    say(
        f"Plan: {len(plan.tasks)} tasks, {plan.phases} phases of {plan.rounds_per_phase} rounds, "
        f"{image_steps(plan, settings.train):,} image-steps"
    )
    show_tasks(experiment.data.timeline)


def show_tasks(timeline: Timeline) -> None:
    table = Table("Task", "Client", "Phases", "Train", "Test", "Classes", box=box.SIMPLE_HEAD, pad_edge=False)
    for index, task in enumerate(timeline.tasks[:_TASKS_SHOWN]):
        phases = "-".join(map(str, sorted({task.first_phase, task.last_phase})))
        cells = f"{index} {task.name or ''}", some(task.clients, 3), phases, np.sum(task.train_counts), task.test_images
        table.add_row(*map(str, cells), some(task.class_names, 2))
    if len(timeline.tasks) > _TASKS_SHOWN:
        table.caption = f"and {len(timeline.tasks) - _TASKS_SHOWN} more tasks"
    say(table)


def show_round(entry: dict[str, Any], rounds: int, seconds_left: float | None) -> None:
    loss = "" if entry["loss"] is None else f"loss {entry['loss']:.3f}, "
    title = f"Round {entry['round']} ({entry['round'] + 1} of {rounds})"
    left = "" if seconds_left is None else f", about {duration(seconds_left)} left"
    say(f"{title}: {loss}{entry['seconds']:.1f} s{left}")


def show_phase(phase: int, scores: dict[str, Score]) -> None:
    started = [accuracy for accuracy in scores["test"]["accuracy"] if accuracy is not None]
    by_task = some((f"{accuracy:.1f}" for accuracy in started), _TASKS_SHOWN)
    say(f"Phase {phase}: accuracy {np.mean(started):.2f} (by task: {by_task})")


def show_results(report: dict[str, Any]) -> None:
    rows = {f"Test ({convention})": metrics for convention, metrics in report["metrics"].items()}
    others = {"Test, task not given": report["task_free"], "Validation": report["validation"]}
    rows |= {f"{title} (defined)": section["metrics"]["defined"] for title, section in others.items() if section}
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for title in _METRICS.values():
        table.add_column(title, justify="right", no_wrap=True)
    for title, metrics in rows.items():
        table.add_row(title, *("-" if metrics[name] is None else f"{metrics[name]:.2f}" for name in _METRICS))
    say(table)
    balanced, pooled = np.mean(report["balanced_accuracy"][-1]), report["pooled_accuracy"][-1]
    say(f"Test accuracy is {balanced:.2f} balanced over classes, and {pooled:.2f} pooled over images.")
    if report["references"] is None:
        say("FT and CT need each task trained alone: add --config.evaluation.references=true.")
    up, down = (report["bytes"][way] / 1e6 for way in ("up", "down"))
    say(f"Sent {up:,.1f} MB up and {down:,.1f} MB down. Took {duration(report['timings']['total'])}.")
