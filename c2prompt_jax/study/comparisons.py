"""Figures that compare a benchmark's rows."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from c2prompt_jax.study.canvas import Plot, one_panel, whole_numbers, wrapped
from c2prompt_jax.study.curves import Curve, draw_curves
from c2prompt_jax.study.display_names import Label, field_name
from c2prompt_jax.study.groups import Benchmark, Row
from c2prompt_jax.study.keys import VARIANTS, key_of
from c2prompt_jax.study.labels import labels_of, value_text
from c2prompt_jax.study.runs import Run

_POINTS_PER_ROUND = 24
_DERIVED_FIELDS = ("images", "phases in all", "aggregator's source")


def comparison_plots(benchmark: Benchmark) -> Iterator[Plot]:
    for draw in (_phases, _bars, _clients, _losses, _traffic, _time):
        if plot := draw(benchmark):
            yield plot


def _by_phase(row: Row) -> np.ndarray:
    """The started tasks' mean accuracy, [seed, phase]. It is NaN where one of them has no score."""

    def of_run(results: dict[str, Any]) -> np.ndarray:
        accuracy, starts = np.array(results["accuracy"], float), [task["first_phase"] for task in results["tasks"]]
        return np.asarray(accuracy.mean(1, where=np.arange(len(accuracy))[:, None] >= starts))

    return np.array([of_run(run.results) for run in row.runs.values()])


def _spread(values: np.ndarray) -> Any:
    return np.std(values, axis=0, ddof=1) if len(values) > 1 else np.zeros_like(values[0])


def _accuracy_label(benchmark: Benchmark) -> str:
    return f"Accuracy, {benchmark.task_wording} (%)"


def _phases(benchmark: Benchmark) -> Plot:
    curves = [
        Curve(row.label.display, 1 + np.arange(by_seed.shape[1]), by_seed.mean(0), _spread(by_seed))
        for row in benchmark.shown
        for by_seed in [_by_phase(row)]
    ]
    has_one_task_a_phase = len(benchmark.sample.results["tasks"]) == len(curves[0].x)
    figure, panels = draw_curves(
        curves, "Tasks learned" if has_one_task_a_phase else "Phase", _accuracy_label(benchmark)
    )
    whole_numbers(panels[0].xaxis)
    caption = "The started tasks' mean accuracy after each phase. A band is one standard deviation over seeds."
    return Plot("phases", caption, figure)


def _bars(benchmark: Benchmark) -> Plot:
    rows = benchmark.shown
    figure, axes = _by_row(rows, f"Final average accuracy, {benchmark.task_wording} (%)")
    for index, row in enumerate(rows):
        if not len(values := np.array(list(row.values("avg").values()))):  # A site missed the last test.
            continue
        error = _spread(values) if len(values) > 1 else None
        bars = axes.barh(index, values.mean(), 0.6, xerr=error, color="C0", capsize=3)
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(xlim=(0, 115), xticks=range(0, 101, 25))
    return Plot("ablation", "Each method and variant at the end, with one standard deviation over seeds.", figure)


def _clients(benchmark: Benchmark) -> Plot | None:
    if not (rows := [row for row in benchmark.shown if row.first.results.get("client_accuracy")]):
        return None
    figure, axes = _by_row(rows, "Accuracy on a client's own classes (%)")
    for index, row in enumerate(rows):
        found = row.first.results["client_accuracy"]
        known = [accuracy for accuracy in found["by_client"] if accuracy is not None]
        axes.plot(known, index + np.linspace(-0.2, 0.2, len(known)), "o", markersize=3.5, alpha=0.6, color="C0")
        axes.plot(found["mean"], index, "k|", markersize=13)
    caption = "Each client's accuracy at the end as a dot, and their mean as a line, for the first seed."
    return Plot("clients", caption, figure)


def _by_row(rows: list[Row], x_label: str) -> tuple[Figure, Axes]:
    labels = [wrapped(row.label.display, 20) for row in rows]
    figure, axes = one_panel(
        x_label, "", 0.9 + len(rows) * (0.12 + 0.15 * max(len(each.splitlines()) for each in labels))
    )
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    return figure, axes


def _losses(benchmark: Benchmark) -> Plot | None:
    curves = []
    for row in benchmark.shown:
        if by_round := _loss_curves(row.first):
            # A NaN between rounds leaves the jump at an aggregation open.
            times = [[*number + np.linspace(0.03, 0.97, _POINTS_PER_ROUND), np.nan] for number in by_round]
            losses = [[*np.mean(of_clients, axis=0), np.nan] for of_clients in by_round.values()]
            curves.append(Curve(row.label.display, np.concatenate(times), np.concatenate(losses)))
    if not curves:
        return None
    figure, panels = draw_curves(curves, "Rounds", "Training loss", marked=False)
    starts = range(0, len(benchmark.sample.results["rounds"]), benchmark.fields["scenario.rounds_per_phase"])[1:]
    for axes in panels:
        axes.vlines(starts, 0, 1, transform=axes.get_xaxis_transform(), color="0.6", linewidth=0.7, linestyle="--")
    panels[0].set_ylim(bottom=0)
    whole_numbers(panels[0].xaxis)
    caption = (
        "The clients' mean loss within each round, for the first seed. The server aggregates at each whole number, "
        "and a phase starts at each dashed line. Methods differ in their terms."
    )
    return Plot("losses", caption, figure)


def _loss_curves(run: Run) -> dict[int, list[np.ndarray]]:
    by_round = defaultdict(list)
    for entry in run.training_losses():
        along = np.linspace(0, 1, _POINTS_PER_ROUND), np.linspace(0, 1, len(entry["loss"]))
        by_round[entry["round"]].append(np.interp(*along, entry["loss"]))
    return by_round


def _traffic(benchmark: Benchmark) -> Plot | None:
    figure = _against(
        benchmark, "Megabytes sent, both ways", lambda entry: (entry["bytes_up"] + entry["bytes_down"]) / 1e6
    )
    return Plot("traffic", "Accuracy after each phase against the traffic until then.", figure) if figure else None


def _time(benchmark: Benchmark) -> Plot | None:
    figure = _against(benchmark, "Seconds of training", lambda entry: entry["seconds"] or 0)
    caption = (
        "Accuracy after each phase against the rounds' time until then, with compiling but without frozen features."
    )
    return Plot("time", caption, figure) if figure else None


def _against(benchmark: Benchmark, x_label: str, cost_of: Callable[[dict[str, Any]], float]) -> Figure | None:
    """Accuracy against the sum of the rounds' costs so far."""
    curves = []
    for row in benchmark.shown:
        by_round = [list(map(cost_of, run.results["rounds"])) for run in row.runs.values()]
        accuracy = _by_phase(row).mean(0)
        if (spent := np.mean(by_round, axis=0).reshape(len(accuracy), -1).sum(1).cumsum()).any():
            curves.append(Curve(row.label.display, spent, accuracy))
    if not curves:
        return None
    figure, panels = draw_curves(curves, x_label, _accuracy_label(benchmark))
    if (spent := np.concatenate([curve.x for curve in curves])).max() > 20 * spent.min():
        _logarithmic(panels[0])
    return figure


def swept_plots(benchmarks: list[Benchmark], display_names: bool) -> Iterator[Plot]:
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
            of_series = [json.loads(key) for key in varied]
            labels = map(Label.of, labels_of(of_series), of_series, repeat(display_names))
            yield _swept(name, list(varied.values()), [label.display for label in labels])


def _swept(name: str, series: list[list[tuple[Any, Row]]], labels: list[str]) -> Plot:
    section = (
        "validation" if all(row.values("avg", section="validation") for points in series for _, row in points) else None
    )
    tested = all(row.first.fields["evaluation.test"] for points in series for _, row in points)
    values = list(dict.fromkeys(value_text(name, value) for points in series for value, _ in points))
    numeric = all(type(value) in (int, float) for points in series for value, _ in points)
    curves = []
    for points, label in zip(series, labels, strict=True):
        places = np.array([value if numeric else values.index(value_text(name, value)) for value, _ in points])
        scores = [np.array(list(row.values("avg", section=section).values()) or [np.nan]) for _, row in points]
        order = np.argsort(places)
        curves.append(
            Curve(
                label, *(np.array(each)[order] for each in (places, [*map(np.mean, scores)], [*map(_spread, scores)]))
            )
        )
    split = section or ("test" if tested else "test or validation")
    figure, (axes, *_) = draw_curves(curves, field_name(name), f"Final {split} accuracy (%)")
    places = np.unique(np.concatenate([curve.x for curve in curves]))
    if numeric and places[0] > 0 and places[-1] >= 10 * places[0]:
        _logarithmic(axes)
    if not numeric or len(places) <= 7:
        axes.set_xticks(places, [f"{place:g}" if numeric else wrapped(values[place], 12) for place in places])
    return Plot(f"swept-{name}", f"Accuracy against {name}. A band is one standard deviation over seeds.", figure)


def _logarithmic(axes: Any) -> None:
    axes.set_xscale("log")
    axes.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:g}"), minor_formatter=NullFormatter())
