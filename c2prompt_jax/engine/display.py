"""What a run prints: its plan, a line for each round and phase, and the closing table."""

from collections import Counter
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from c2prompt_jax.engine.evaluation import Score
from c2prompt_jax.engine.execution import image_steps
from c2prompt_jax.engine.simulation import Simulation
from c2prompt_jax.engine.timeline import Timeline
from c2prompt_jax.messages import duration, say, some

_TASKS_SHOWN = 15
_METRICS = {"avg": "Avg", "aia": "AIA", "fm": "FM", "ft": "FT", "bt": "BT", "ct": "CT", "fgt": "FGT"}


def show_plan(simulation: Simulation) -> None:
    settings, timeline, execution = simulation.experiment.settings, simulation.timeline, simulation.execution
    devices = Counter(device.device_kind for device in execution.devices.mesh.devices.flat)
    say(
        f"Devices: {', '.join(f'{count} x {kind}' for kind, count in devices.items())}, computing in {execution.precision}"
    )
    say(
        f"Method: {settings.method.name} on {settings.backbone.name} at {settings.backbone.image_size} px, seed {settings.seed}"
    )
    say(
        f"Plan: {timeline.clients} clients, {len(timeline.tasks)} tasks, {timeline.phases} phases of {timeline.rounds_per_phase} "
        f"rounds, {image_steps(simulation.experiment.data.plan, settings.train):,} image-steps"
    )
    show_tasks(timeline)


def show_tasks(timeline: Timeline) -> None:
    table = Table("Task", "Clients", "Phases", "Train", "Test", "Classes", box=box.SIMPLE_HEAD, pad_edge=False)
    for index, task in enumerate(timeline.tasks[:_TASKS_SHOWN]):
        phases = (
            f"{task.first_phase}-{task.last_phase}" if task.last_phase > task.first_phase else str(task.first_phase)
        )
        cells = f"{index} {task.name or ''}", some(task.clients, 3), phases, np.sum(task.train_counts), task.test_images
        table.add_row(*map(str, cells), some(task.class_names, 3))
    if len(timeline.tasks) > _TASKS_SHOWN:
        table.caption = f"and {len(timeline.tasks) - _TASKS_SHOWN} more tasks"
    say(table)


def show_round(entry: dict[str, Any], rounds: int, seconds_left: float) -> None:
    loss = "" if entry["loss"] is None else f"loss {entry['loss']:.3f}, "
    say(
        f"Round {entry['round']} ({entry['round'] + 1}/{rounds}): {loss}{entry['seconds']:.1f} s, about {duration(seconds_left)} left"
    )


def show_phase(phase: int, scores: dict[str, Score]) -> None:
    by_task = [accuracy for accuracy in scores["test"]["accuracy"] if accuracy is not None]
    say(
        f"Phase {phase}: accuracy {np.mean(by_task):.2f} (by task: {some((f'{value:.1f}' for value in by_task), _TASKS_SHOWN)})"
    )


def show_results(report: dict[str, Any]) -> None:
    told = "task known" if report["task_known"] else "task not given"
    rows = {f"Test, {told}: {convention}": metrics for convention, metrics in report["metrics"].items()}
    sections = {"Test, task not given": report["task_free"], f"Validation, {told}": report["validation"]}
    rows |= {f"{title}: defined": section["metrics"]["defined"] for title, section in sections.items() if section}
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for title in _METRICS.values():
        table.add_column(title, justify="right", no_wrap=True)
    for title, metrics in rows.items():
        table.add_row(title, *("-" if metrics[name] is None else f"{metrics[name]:.2f}" for name in _METRICS))
    say(table)
    say(
        f"Balanced accuracy {np.mean(report['balanced_accuracy'][-1]):.2f}, pooled over images {report['pooled_accuracy'][-1]:.2f}."
    )
    if report["held_out_accuracy"]:
        say(f"Accuracy on the held-out domain: {report['held_out_accuracy'][-1]:.2f}.")
    if report["references"] is None:
        say("FT and CT need each task trained alone: add --config.evaluation.references=true.")
    traffic = report["bytes"]
    say(
        f"Sent {traffic['up'] / 1e6:,.1f} MB up and {traffic['down'] / 1e6:,.1f} MB down, in {duration(report['timings']['total'])}."
    )
