"""Figures of a single run: its plan, its matrices, and where its prompts attend."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from c2prompt_jax.scenarios.timeline import TaskOutline
from c2prompt_jax.store.predictions import read_answers
from c2prompt_jax.store.workdir import Workdir
from c2prompt_jax.study.canvas import WIDTH, Plot, one_panel, whole_numbers, wrapped
from c2prompt_jax.study.runs import Run

_MOST_TICKS = 30
_MATRICES = {
    "W": "W, the rule's weights in the last round: a row is what a client, or one of its components, takes from each",
    "R": "R, the relations between slots at the end",
}


def holdings_plot(run: Run) -> Plot:
    names, labels, counts = run.results["class_names"], [], []
    for number, task in enumerate((TaskOutline(**stored) for stored in run.results["tasks"]), 1):
        for client, span, held in zip(task.clients, task.client_spans, task.train_counts, strict=True):
            phases = "-".join(str(phase + 1) for phase in sorted(set(span)))
            labels.append(f"task {number}, client {client + 1} ({phases})")
            counts.append(np.bincount(task.classes, held, len(names)))
    used = np.flatnonzero(np.any(counts, axis=0))
    named = len(used) <= 20
    figure, axes = one_panel("" if named else "Class, of those in use", "", 2.2 + 0.17 * min(len(labels), _MOST_TICKS))
    image = axes.imshow(
        np.ma.masked_equal(np.array(counts)[:, used], 0), aspect="auto", vmin=0, cmap="Blues", interpolation="nearest"
    )
    step = -(-len(labels) // _MOST_TICKS)
    axes.set_yticks(range(0, len(labels), step), labels[::step], fontsize=9)
    if named:
        axes.set_xticks(range(len(used)), [_clipped(names[label]) for label in used], rotation=90, fontsize=9)
    axes.set_title(f"Seed {run.seed}; phases in brackets")
    whole_numbers(figure.colorbar(image, label="Training images").ax.yaxis)
    return Plot("holdings", f"Who holds which classes when, under seed {run.seed}.", figure)


def run_plots(run: Run, label: str, number: int) -> Iterator[Plot]:
    accuracy = np.array(run.results["accuracy"], float).T
    figure, axes = one_panel("After phase", "Task", 1.6 + 0.25 * min(len(accuracy), 16))
    from_one = 0.5, accuracy.shape[1] + 0.5, len(accuracy) + 0.5, 0.5
    image = axes.imshow(accuracy, aspect="auto", vmin=0, vmax=100, interpolation="nearest", extent=from_one)
    figure.colorbar(image, label="Accuracy (%)")
    if len(accuracy) <= 16 and accuracy.shape[1] <= 10:
        for task, phase in np.argwhere(np.isfinite(accuracy)):
            value = accuracy[task, phase]
            axes.text(
                phase + 1,
                task + 1,
                f"{value:.0f}",
                ha="center",
                va="center",
                color="k" if value > 55 else "w",
                fontsize=9,
            )
    whole_numbers(axes.xaxis, axes.yaxis)
    axes.set_title(wrapped(f"{label}, seed {run.seed}", 40))
    yield Plot(f"matrix-{number}", f"The accuracy matrix of {label}, seed {run.seed}.", figure)
    if confusion := _confusion(run, label, number):
        yield confusion

    for index, (name, stored) in enumerate(run.results.get("matrices", {}).items()):
        matrix = np.array(stored, float)
        figure, axes = one_panel("Giving", "Taking", 3.9)
        flat = (
            matrix.mean(0)
            if matrix.ndim == 3
            else np.atleast_2d(matrix.reshape(len(matrix), -1) if matrix.ndim else matrix)
        )
        figure.colorbar(axes.imshow(flat, cmap="magma", interpolation="nearest"), label="Weight")
        whole_numbers(axes.xaxis, axes.yaxis)
        if name == "W":
            _mark_clients(axes, len(flat), len(run.results["client_metrics"]))
        elif name == "R":
            axes.set(xlabel="Giving slot", ylabel="Taking slot")
        axes.set_title(wrapped(f"{name} of {label}, seed {run.seed}", 40))
        caption = _MATRICES.get(name, name) + (", averaged over blocks" if matrix.ndim == 3 else "")
        yield Plot(f"{name if name in _MATRICES else f'other{index}'}-{number}", f"{caption}. Seed {run.seed}.", figure)


def _confusion(run: Run, label: str, number: int) -> Plot | None:
    names, split = run.results["class_names"], "test" if run.fields["evaluation.test"] else "validation"
    if not (pairs := read_answers(Workdir(run.folder).predictions_file, names, split)):
        return None
    # In the order in which they were learned, which shows a bias towards the latest.
    order = list(dict.fromkeys(each for task in run.results["tasks"] for each in task["classes"]))
    place = np.zeros(len(names), int)
    place[order] = np.arange(len(order))
    counts = np.zeros((len(order), len(order)))
    np.add.at(counts, tuple(place[np.transpose(pairs)]), 1)
    figure, axes = one_panel("Predicted class", "True class", 4.2)
    shares, from_one = 100 * counts / counts.sum(1, keepdims=True).clip(1), (0.5, len(order) + 0.5)
    image = axes.imshow(shares, vmin=0, vmax=100, cmap="Blues", extent=(*from_one, *from_one[::-1]))
    figure.colorbar(image, label="Share of the class's images (%)", shrink=0.8)
    whole_numbers(axes.xaxis, axes.yaxis)
    if len(order) <= 20:
        ticks = range(1, len(order) + 1), [_clipped(names[each]) for each in order]
        axes.set_xticks(*ticks, rotation=90, fontsize=9)
        axes.set_yticks(*ticks, fontsize=9)
    axes.set_title(wrapped(f"{label}, seed {run.seed}", 40))
    caption = f"The confusion matrix of {label} at the end, without the task if tested so. Classes are as learned."
    return Plot(f"confusion-{number}", caption, figure)


def _mark_clients(axes: Axes, rows: int, clients: int) -> None:
    each, spare = divmod(rows, clients)
    if spare or clients > 16:
        return
    for axis, role in (axes.xaxis, "Giving"), (axes.yaxis, "Taking"):
        axis.set_ticks(each * (np.arange(clients) + 0.5) - 0.5, list(map(str, range(1, clients + 1))))
        axis.set_label_text(f"{role} client" + ", by component" * (each > 1))
    for edge in each * np.arange(1, clients) - 0.5:
        axes.axhline(edge, color="w", linewidth=0.6)
        axes.axvline(edge, color="w", linewidth=0.6)


def attention_plot(names: list[str], maps: Mapping[str, tuple[Any, np.ndarray]]) -> Plot:
    """`maps` has, for each label, the images as that model sees them and its attention over their patches."""
    columns = 1 + len(maps)
    figure = Figure((WIDTH, 1.1 + (WIDTH / columns + 0.05) * len(names)))
    grid = figure.subplots(
        len(names), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": [], "frame_on": False}
    )
    for row, (name, panels) in enumerate(zip(names, grid, strict=True)):
        panels[0].imshow(next(iter(maps.values()))[0][row])
        panels[0].set_ylabel(_clipped(name), fontsize=9)
        for panel, (views, attention) in zip(panels[1:], maps.values(), strict=True):
            panel.imshow(views[row].mean(-1), cmap="gray", extent=(0, 1, 0, 1))
            heat = panel.imshow(
                attention[row], cmap="inferno", alpha=0.65, extent=(0, 1, 0, 1), interpolation="nearest"
            )
    for panel, title in zip(grid[0], ["Image", *maps], strict=True):
        panel.set_title(wrapped(title, 16))
    bar = figure.colorbar(heat, ax=grid, location="bottom", shrink=0.7, label="Attention, within each map")
    bar.set_ticks(heat.get_clim(), labels=["least", "most"])
    caption = "Attention between the prompts and the image's patches, without the task. Each map has its own scale."
    return Plot("attention", caption, figure)


def _clipped(name: str) -> str:
    line = wrapped(name, 10_000)
    return line if len(line) <= 16 else f"{line[:15]}…"
