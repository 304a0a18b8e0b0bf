"""Figures that compare a benchmark's rows."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, NullFormatter

from c2prompt_jax.study.canvas import Plot, add_legend, line_style, one_panel, whole_numbers, wrapped
from c2prompt_jax.study.groups import Benchmark, Row
from c2prompt_jax.study.keys import VARIANTS, key_of
from c2prompt_jax.study.labels import labels_of, value_text
from c2prompt_jax.study.runs import Run

_POINTS_PER_ROUND = 24
_DERIVED_FIELDS = ("images", "phases in all", "aggregator's source")


def comparison_plots(benchmark: Benchmark) -> Iterator[Plot]:
    for draw in (_phases, _bars, _losses, _traffic):
        if plot := draw(benchmark):
            yield plot


def _by_phase(row: Row) -> np.ndarray:
    """The started tasks' mean accuracy, [seed, phase]."""
    return np.array([np.nanmean(np.array(run.results["accuracy"], float), axis=1) for run in row.runs.values()])


def _spread(values: np.ndarray) -> Any:
    return np.std(values, axis=0, ddof=1) if len(values) > 1 else np.zeros_like(values[0])


def _phases(benchmark: Benchmark) -> Plot:
    figure, axes = one_panel("Phase", f"Accuracy, {benchmark.task_wording} (%)")
    for index, row in enumerate(benchmark.shown):
        curves, style = _by_phase(row), line_style(index)
        mean, spread, phases = curves.mean(0), _spread(curves), np.arange(curves.shape[1])
        axes.plot(phases, mean, marker="o", label=row.label, **style)
        axes.fill_between(phases, mean - spread, mean + spread, color=style["color"], alpha=0.12, linewidth=0)
    whole_numbers(axes.xaxis)
    add_legend(figure, axes)
    return Plot(
        "phases",
        "The started tasks' mean accuracy after each phase. A band is one standard deviation over seeds.",
        figure,
    )


def _bars(benchmark: Benchmark) -> Plot:
    rows = benchmark.shown
    figure, axes = one_panel(f"{benchmark.average_name}, {benchmark.task_wording} (%)", "", 0.9 + 0.45 * len(rows))
    for index, row in enumerate(rows):
        if not len(values := np.array(list(row.values("avg").values()))):  # A site missed the last test.
            continue
        error = _spread(values) if len(values) > 1 else None
        bars = axes.barh(index, values.mean(), 0.6, xerr=error, color=line_style(index)["color"], capsize=3)
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_yticks(range(len(rows)), [wrapped(row.label, 20) for row in rows])
    axes.set(xlim=(0, 115), xticks=range(0, 101, 25), ylim=(len(rows) - 0.4, -0.6))
    return Plot("ablation", "Each method and variant at the end, with one standard deviation over seeds.", figure)


def _losses(benchmark: Benchmark) -> Plot | None:
    figure, axes = one_panel("Round; the server aggregates at each whole number", "Training loss")
    for index, row in enumerate(benchmark.shown):
        if by_round := _loss_curves(row.first):
            # A NaN between rounds leaves the jump at an aggregation open.
            times = np.concatenate(
                [[*number + np.linspace(0.03, 0.97, _POINTS_PER_ROUND), np.nan] for number in by_round]
            )
            losses = np.concatenate([[*np.mean(curves, axis=0), np.nan] for curves in by_round.values()])
            axes.plot(times, losses, label=row.label, linewidth=1.2, **line_style(index))
    if not axes.lines:
        return None
    rounds = len(benchmark.sample.results["rounds"])
    axes.vlines(range(1, rounds + 1), 0, 1, transform=axes.get_xaxis_transform(), color="0.88", linewidth=0.7, zorder=0)
    starts = range(0, rounds, benchmark.fields["scenario.rounds_per_phase"])[1:]
    axes.vlines(
        starts, 0, 1, transform=axes.get_xaxis_transform(), color="0.3", linewidth=0.9, linestyle="--", zorder=0
    )
    axes.set_ylim(bottom=0)
    axes.set_title("First seed; a phase starts at each dashed line")
    whole_numbers(axes.xaxis)
    add_legend(figure, axes)
    return Plot(
        "losses", "The clients' mean loss within each round, for the first seed. Methods differ in their terms.", figure
    )


def _loss_curves(run: Run) -> dict[int, list[np.ndarray]]:
    by_round = defaultdict(list)
    for entry in run.training_losses():
        along = np.linspace(0, 1, _POINTS_PER_ROUND), np.linspace(0, 1, len(entry["loss"]))
        by_round[entry["round"]].append(np.interp(*along, entry["loss"]))
    return by_round


def _traffic(benchmark: Benchmark) -> Plot | None:
    figure, axes = one_panel("Megabytes sent so far, both ways", f"Accuracy, {benchmark.task_wording} (%)")
    for index, row in enumerate(benchmark.shown):
        by_round = [
            [entry["bytes_up"] + entry["bytes_down"] for entry in run.results["rounds"]] for run in row.runs.values()
        ]
        accuracy = _by_phase(row).mean(0)
        sent = np.mean(by_round, axis=0).reshape(len(accuracy), -1).sum(1).cumsum() / 1e6
        if sent.any():
            axes.plot(sent, accuracy, marker="o", label=row.label, **line_style(index))
    if not axes.lines:
        return None
    sent = np.concatenate([np.asarray(line.get_xdata()) for line in axes.lines])
    if sent.max() > 20 * sent.min():
        _logarithmic(axes)
    add_legend(figure, axes)
    return Plot("traffic", "Accuracy after each phase against the traffic until then.", figure)


def swept_plots(benchmarks: list[Benchmark]) -> Iterator[Plot]:
    """A figure of accuracy against a field, for each field that is the only difference between some rows."""
    rows = [(benchmark.fields | row.fields, row) for benchmark in benchmarks for row in benchmark.rows]
    for name in dict.fromkeys(name for fields, _ in rows for name in fields if "." in name):
        if name in VARIANTS or name.endswith(".name") or name == "evaluation.test":
            continue
        free = _DERIVED_FIELDS[0 if name.startswith("data.") else 1 :]
        series: defaultdict[str, list[tuple[Any, Row]]] = defaultdict(list)
        for fields, row in rows:
            if name in fields:
                series[key_of({key: fields[key] for key in fields if key not in (name, *free)})].append(
                    (fields[name], row)
                )
        varied = {key: points for key, points in series.items() if len({str(value) for value, _ in points}) > 1}
        if varied:
            yield _swept(name, list(varied.values()), labels_of([json.loads(key) for key in varied]))


def _swept(name: str, series: list[list[tuple[Any, Row]]], labels: list[str]) -> Plot:
    section = (
        "validation" if all(row.values("avg", section="validation") for points in series for _, row in points) else None
    )
    tested = all(row.first.fields["evaluation.test"] for points in series for _, row in points)
    figure, axes = one_panel(name, f"Final {section or ('test' if tested else 'test or validation')} accuracy (%)")
    values = [value for points in series for value, _ in points]
    numeric = all(type(value) in (int, float) for value in values)
    for index, (points, label) in enumerate(zip(series, labels, strict=True)):
        points = sorted(points, key=lambda point: point[0]) if numeric else points
        scores = [np.array(list(row.values("avg", section=section).values())) for _, row in points]
        places = [value if numeric else wrapped(value_text(name, value), 12) for value, _ in points]
        axes.errorbar(
            places,
            list(map(np.mean, scores)),
            list(map(_spread, scores)),
            marker="o",
            capsize=3,
            label=label,
            **line_style(index),
        )
    if numeric and min(values) > 0 and max(values) >= 10 * min(values):
        _logarithmic(axes)
    if numeric and len(set(values)) <= 7:
        axes.set_xticks(sorted(set(values)))
    add_legend(figure, axes)
    return Plot(f"swept-{name}", f"Accuracy against {name}, with one standard deviation over seeds.", figure)


def _logarithmic(axes: Any) -> None:
    axes.set_xscale("log")
    axes.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:g}"), minor_formatter=NullFormatter())
