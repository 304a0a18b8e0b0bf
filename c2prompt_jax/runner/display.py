"""What a run prints: its plan, a line for each round and phase, and the closing table."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from c2prompt_jax import methods
from c2prompt_jax.aggregation.interface import name_of
from c2prompt_jax.backends.vmap.planner import Execution, image_steps
from c2prompt_jax.base.messages import amount, duration, say, some
from c2prompt_jax.federation.modes import MODES
from c2prompt_jax.inference.scores import Score
from c2prompt_jax.methods.requests import TRAINING
from c2prompt_jax.runner.experiment import Experiment
from c2prompt_jax.scenarios.timeline import Timeline

_TASKS_SHOWN = 15
AVERAGE_NAMES = {"class_incremental": "FAA", "domains": "ACC"}
_METRICS = {"avg": "Avg", "aia": "AIA", "fm": "FM", "ft": "FT", "bt": "BT", "ct": "CT", "fgt": "FGT"}


def show_devices(experiment: Experiment, execution: Execution, attention_choice: str) -> None:
    plan = experiment.trained_plan
    kinds = Counter(device.device_kind for device in execution.devices.mesh.devices.flat)
    devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    at_once = min(plan.clients, execution.lanes * execution.devices.rows)
    chunks = "" if experiment.releases else f", {at_once} of {plan.clients} clients at a time"  # It follows the counts.
    say(f"Devices: {devices}, in {execution.precision}{chunks}")
    if execution.devices.mesh.devices.flat[0].platform != "cpu":
        say(f"Attention: {attention_choice}")


def show_plan(experiment: Experiment) -> None:
    settings, plan, backbone = experiment.settings, experiment.trained_plan, experiment.settings.backbone
    rule = f" with {name_of(settings.aggregator.source)}" if settings.aggregator.source else ""
    say(f"Method: {settings.method.name}{rule} on {backbone.name} at {backbone.image_size} px, seed {settings.seed}")
    if experiment.mode.bound_description:
        say(f"Bound: {experiment.mode.bound_description}. No client is sampled, drops out or is faulty.")
    rounds = f"{len(experiment.data.plan.tasks)} tasks, {plan.phases} phases of {plan.rounds_per_phase} rounds"
    if experiment.releases:
        own = experiment.releases[-1]
        say(f"Plan: {rounds}")
        say(f"Privacy: {len(own.rounds):,} releases of {own.content}, with noise of deviation {own.noise_std:.4g}")
        if methods.find(settings.method.name).private_form:
            say(f"In a private run, {settings.method.name} is its solved head alone, and trains no prompts.")
    else:
        say(f"Plan: {rounds}, {image_steps(plan, settings.train) * experiment.mode.method.trains:,} image-steps")
    show_tasks(experiment.data.timeline, shows_counts=not experiment.releases)
    for client, rows in experiment.data.plan.unlabelled_holdings:
        say(f"Client {client} has {len(rows):,} images without labels.")


def show_tasks(timeline: Timeline, shows_counts: bool = True) -> None:
    table = Table("Task", "Client", "Phases", "Train", "Test", "Classes", box=box.SIMPLE_HEAD, pad_edge=False)
    for index, task in enumerate(timeline.tasks[:_TASKS_SHOWN]):
        phases = "-".join(map(str, sorted({task.first_phase, task.last_phase})))
        trained = np.sum(task.train_counts) if shows_counts else "withheld"
        cells = f"{index} {task.name or ''}", some(task.clients, 3), phases, trained, task.test_images
        table.add_row(*map(str, cells), some(task.class_names, 2))
    if len(timeline.tasks) > _TASKS_SHOWN:
        table.caption = f"and {len(timeline.tasks) - _TASKS_SHOWN} more tasks"
    say(table)


def within_round(report: Callable[..., None], number: int, title: str, width: float) -> Callable[[str, float], None]:
    """Moves a bar that counts rounds by `width` over a round's local training. Other work gives its own percentage."""
    trained = 0.0

    def on_progress(purpose: str, share: float) -> None:
        nonlocal trained
        if purpose == TRAINING:
            trained = max(trained, share)
        report(number + width * trained, f"{title}: {purpose}" + ("" if purpose == TRAINING else f" {share:.0%}"))

    return on_progress


def show_round(entry: dict[str, Any], rounds: int, seconds_left: float | None) -> None:
    loss = "" if entry["loss"] is None else f"loss {entry['loss']:.3f}, "
    title = f"Round {entry['round']} ({entry['round'] + 1} of {rounds})"
    left = "" if seconds_left is None else f", about {duration(seconds_left)} left"
    left += f"; left out client {some(entry['left_out'])}" if entry["left_out"] else ""
    took = "done" if entry["seconds"] is None else f"{entry['seconds']:.1f} s"
    say(f"{title}: {loss}{took}{left}")


def show_phase(phase: int, scores: dict[str, Score]) -> None:
    split = "validation" if scores["test"]["pooled_accuracy"] is None else "test"
    started = [accuracy for accuracy in scores[split]["accuracy"] if accuracy is not None]
    by_task = some((f"{accuracy:.1f}" for accuracy in started), _TASKS_SHOWN)
    held_out = f", held out {_figure(scores['held_out']['accuracy'])}" if "held_out" in scores else ""
    title = "accuracy" if split == "test" else "validation accuracy"
    say(f"Phase {phase}: {title} {np.mean(started):.2f} (by task: {by_task}){held_out}")
    if (novelty := scores[split].get("novelty")) and novelty["auroc"] is not None:
        say(f"Phase {phase}: unknown images have AUROC {novelty['auroc']:.2f} and FPR95 {novelty['fpr95']:.2f}")
    if (success := scores[split].get("attack_success")) is not None:
        say(f"Phase {phase}: the backdoor works on {success:.2f} % of the stamped test images")


def show_results(report: dict[str, Any]) -> None:
    task_known = report.get("task_known", True)
    told, tested = "task given" if task_known else "no task", report["pooled_accuracy"][-1] is not None
    rows = {f"Test, {told} ({convention})": metrics for convention, metrics in report["metrics"].items()}
    others = {
        "Test, no task": task_known and report["task_free"],
        "Test, within the task": report.get("within_task"),
        f"Validation, {told}": report["validation"],
    }
    rows |= {title: section["metrics"]["defined"] for title, section in others.items() if section}
    rows = {title: metrics for title, metrics in rows.items() if tested or not title.startswith("Test")}
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    for title in (
        _METRICS | ({} if task_known else {"avg": AVERAGE_NAMES[report["config"]["scenario"]["name"]]})
    ).values():
        table.add_column(title, justify="right", no_wrap=True)
    for title, metrics in rows.items():
        table.add_row(title, *(_figure(metrics[name]) for name in _METRICS))
    say(table)
    if tested:
        _show_test_details(report)
    show_client_memory(report.get("client_memory", {}))
    if privacy := report.get("privacy"):
        guarantee = f"ε = {privacy['epsilon']:.4g} and δ = {privacy['delta']:g}"
        say(f"Private for each {privacy['unit']}, with {guarantee}. {privacy['not_covered']}")
    up, down = (report["bytes"][way] / 1e6 for way in ("up", "down"))
    say(f"Sent {up:,.1f} MB up and {down:,.1f} MB down. Took {duration(report['timings']['total'])}.")


def show_client_memory(sizes: dict[str, int]) -> None:
    if sizes:
        say(f"Each client keeps, and never sends: {', '.join(f'{name} {amount(sizes[name])}' for name in sizes)}")


def _show_test_details(report: dict[str, Any]) -> None:
    balanced, pooled = np.nanmean(np.array(report["balanced_accuracy"][-1], float)), report["pooled_accuracy"][-1]
    say(
        f"Test accuracy is {pooled:.2f} over all images. "
        f"The mean over tasks of their class-balanced accuracy is {balanced:.2f}."
    )
    if clients := report.get("client_accuracy"):
        mean, worst = clients["mean"], clients["worst"]
        say(f"On their own label distributions, clients get {mean:.2f}, and the worst {worst:.2f}.")
    if report["config"]["scenario"]["name"] == "domains":
        for client, metrics in enumerate(report["client_metrics"][:_TASKS_SHOWN]):
            say(f"Client {client}, on its own domains: ACC {_figure(metrics['acc'])}, FGT {_figure(metrics['fgt'])}")
    if held_out := report.get("held_out"):
        say(f"On the held-out images, of {held_out['name']}, accuracy is {_figure(held_out['accuracy'][-1])}.")
    mode = MODES[report["config"].get("federation", {}).get("mode", "federated")]
    if report["references"] is None and not (mode.bound_description or report.get("privacy") or report.get("sites")):
        say("FT and CT need each task trained alone: add --config.evaluation.references=true.")


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
