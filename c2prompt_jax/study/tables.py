"""A benchmark's tables, as text and numbers that any format can write."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from c2prompt_jax.base.errors import unknown
from c2prompt_jax.study.display_names import METHODS, Label
from c2prompt_jax.study.further_scores import FURTHER_SCORES
from c2prompt_jax.study.groups import Benchmark, Row
from c2prompt_jax.study.metric_columns import HIGHER, LOWER, Column, title_in
from c2prompt_jax.study.paper import paper_rows
from c2prompt_jax.study.runs import Run

_ARROWS = {HIGHER: "↑", LOWER: "↓"}


class Number(NamedTuple):
    value: float
    spread: float | None = None
    decimals: int = 2

    @classmethod
    def mean_of(cls, values: Iterable[float | None], decimals: int = 2) -> "Number | None":
        """The mean of the values that are not None, with the sample standard deviation if there are several."""
        known = [value for value in values if value is not None]
        spread = float(np.std(known, ddof=1)) if len(known) > 1 else None
        return cls(float(np.mean(known)), spread, decimals) if known else None

    def __str__(self) -> str:
        parts = (f"{part:z,.{self.decimals}f}" for part in (self.value, self.spread) if part is not None)
        return " ± ".join(parts)


Entry = str | Number | None


@dataclass
class Table:
    name: str  # The stem of the table's CSV file.
    title: str
    rows: list[dict[str, Entry]]
    notes: list[str] = field(default_factory=list)
    better: dict[str, int] = field(default_factory=dict)  # By column, `HIGHER` or `LOWER`.
    unranked: Collection[int] = ()  # Rows that are never marked as the best: bounds, and another paper's figures.

    @property
    def columns(self) -> list[str]:
        """The columns in which some row has an entry."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def is_numeric(self, column: str) -> bool:
        return any(isinstance(row.get(column), Number) for row in self.rows)

    def heading(self, column: str) -> str:
        return f"{column} {_ARROWS[self.better[column]]}" if column in self.better else column

    def text(self, row: dict[str, Entry], column: str) -> str:
        entry = row.get(column)
        return "-" if entry is None else " ".join((entry.display if isinstance(entry, Label) else str(entry)).split())

    def is_best(self, row: dict[str, Entry], column: str) -> bool:
        """As the figures are printed. If all are equal, none is."""
        scores = {
            id(each): self.better[column] * round(entry.value, entry.decimals)
            for index, each in enumerate(self.rows)
            if column in self.better and index not in self.unranked and isinstance(entry := each.get(column), Number)
        }
        return len(set(scores.values())) > 1 and scores.get(id(row)) == max(scores.values())


def tables_of(benchmark: Benchmark, convention: str | None, baseline: str | None, columns: list[Column]) -> list[Table]:
    tables = [
        _accuracy(benchmark, convention, columns),
        _differences(benchmark, baseline),
        _further(benchmark),
        _cost(benchmark),
        _validation(benchmark),
    ]
    return [table for table in tables if table.rows]


def unfinished_table(runs: list[Run]) -> Table:
    rows: list[dict[str, Entry]] = [{"Run": run.name, "State": run.status} for run in runs if not run.results]
    return Table("unfinished", "Runs without results", rows, ["These are in no mean."])


def find_row(rows: list[Row], name: str) -> Row | None:
    """The first row with `name` as its label, its method or the folder of one of its runs."""
    names: list[Callable[[Row], Iterable[str]]] = [
        lambda row: [row.label, row.label.display],
        lambda row: [row.fields["method.name"], METHODS.get(row.fields["method.name"], "")],
        lambda row: [name for run in row.runs.values() for name in (run.name, run.folder.name)],
    ]
    return next((row for of in names for row in rows if name.strip().casefold() in map(str.casefold, of(row))), None)


def require_row(benchmarks: list[Benchmark], name: str, kind: str) -> Row:
    rows = [row for benchmark in benchmarks for row in benchmark.shown]
    if (row := find_row(rows, name)) is None:
        raise unknown(kind, name, {row.label for row in rows})
    return row


def only_rows(benchmarks: list[Benchmark], names: Sequence[str]) -> list[Benchmark]:
    """With the named rows, in that order. A method's name stands for all its rows."""
    for name in names:
        require_row(benchmarks, name, "row")
    kept = []
    for benchmark in benchmarks:
        rows = {id(row): row for name in names for row in benchmark.rows if find_row([row], name)}
        kept.append(replace(benchmark, rows=list(rows.values())) if names else benchmark)
    return [benchmark for benchmark in kept if benchmark.shown]


def legend(columns: Mapping[str, Column]) -> str:
    return " ".join(f"{title} {_ARROWS[column.better]}: {column.meaning}." for title, column in columns.items())


def convention_of(benchmark: Benchmark, chosen: str | None) -> str:
    return chosen or ("published" if paper_rows(benchmark) else "defined")


def _accuracy(benchmark: Benchmark, convention: str | None, columns: list[Column]) -> Table:
    published, task_known = paper_rows(benchmark), benchmark.sample.results.get("task_known", True)
    convention = convention_of(benchmark, convention)
    titled = {title_in(benchmark, column): column for column in columns}
    rows = [
        _named(row)
        | {
            title: Number.mean_of(each.read(run, convention) for run in row.runs.values())
            for title, each in titled.items()
        }
        for row in benchmark.shown
    ]
    for method, figures in published.items():
        comparable = {
            title: Number(figures[each.metric])
            for title, each in titled.items()
            if each.metric in figures and (convention == "published" or each.metric in ("avg", "aia", "fm"))
        }
        rows += [{"Method": f"{method} (the paper's)", **comparable}] if comparable else []
    notes = [
        f"Percent on {benchmark.split} images, {'with' if task_known else 'without'} the task given, "
        f"in the {convention} convention. Mean ± standard deviation over seeds.",
        *(legend({title: each}) for title, each in titled.items() if any(row.get(title) for row in rows)),
        *benchmark.notes,
    ]
    if any(0 < len(row.values("ft", convention)) < len(row.runs) for row in benchmark.shown):
        notes.append("FT and CT are of the seeds that have references, which not all do.")
    if len(benchmark.shown) < len(benchmark.rows):
        notes.append("Where a method has several settings, this is the one that is best on validation images.")
    better = {title: each.better for title, each in titled.items()}
    unranked = {*range(len(rows))} - {index for index, row in enumerate(benchmark.shown) if not row.is_bound}
    return Table("accuracy", "Accuracy", rows, notes, better, unranked)


def _differences(benchmark: Benchmark, baseline: str | None) -> Table:
    base = (baseline and find_row(benchmark.shown, baseline)) or benchmark.shown[0]
    rows: list[dict[str, Entry]] = []
    for row in (row for row in benchmark.shown if row is not base):
        pairs = [
            (row.runs[seed], base.runs[seed])
            for seed in row.runs.keys() & base.runs.keys()
            if len({each.runs[seed].results["provenance"]["data_fingerprint"] for each in (row, base)}) == 1
        ]
        averages = [(mine.metric("avg"), its.metric("avg")) for mine, its in pairs]
        differences = [mine - its for mine, its in averages if mine is not None and its is not None]
        rows.append({"Method": row.label} | paired_difference(differences))
    notes = ["Pairs are runs with the same seed and images. The interval is Student's t, and needs two pairs."]
    return Table("differences", f"{benchmark.average_name} minus that of {base.label.display}", rows, notes)


def paired_difference(differences: Collection[float]) -> dict[str, Entry]:
    """The number of differences, their mean and, for two or more, Student's 95 % interval."""
    entries: dict[str, Entry] = {"Pairs": Number(len(differences), decimals=0)}
    if mean := Number.mean_of(differences):
        entries["Difference"] = Number(mean.value)
    if mean and mean.spread is not None:
        margin = stats.t.ppf(0.975, len(differences) - 1) * mean.spread / len(differences) ** 0.5
        entries |= {"95 % from": Number(mean.value - margin), "to": Number(mean.value + margin)}
    return entries


def _further(benchmark: Benchmark) -> Table:
    scores = [score for score in FURTHER_SCORES if any(score.applies(row.first.results) for row in benchmark.shown)]
    rows: list[dict[str, Entry]] = [
        {"Method": row.label} | {score.title: _over_seeds(row, score.read) for score in scores}
        for row in benchmark.shown
        if scores
    ]
    return Table("further", "Further scores", rows, list(dict.fromkeys(score.legend for score in scores)))


def _cost(benchmark: Benchmark) -> Table:
    def mean(row: Row, section: str, name: str, unit: float, decimals: int) -> Number | None:
        known = [run.results[section][name] / unit for run in row.runs.values() if section in run.results]
        return Number(float(np.mean(known)), decimals=decimals) if known else None

    rows: list[dict[str, Entry]] = [
        {
            "Method": row.label,
            "MB up": mean(row, "bytes", "up", 1e6, 2),
            "MB down": mean(row, "bytes", "down", 1e6, 2),
            "MB kept": _client_memory(row),
            "Parameters": mean(row, "parameters", "total", 1, 0),
            "Seconds": Number(
                float(np.mean([_seconds(run.results["timings"]) for run in row.runs.values()])), decimals=0
            ),
            "Of them, training": mean(row, "timings", "training", 1, 0),
        }
        for row in benchmark.shown
    ]
    notes = [
        "Traffic is over all clients and rounds. Parameters are those that a client trains. Seconds include compiling."
    ]
    if any(row["MB kept"] for row in rows):
        notes.append("MB kept is the room at each client for what it never sends, such as exemplars.")
    return Table("cost", "Cost", rows, notes)


def _client_memory(row: Row) -> Number | None:
    size = np.mean([sum(run.results.get("client_memory", {}).values()) for run in row.runs.values()])
    return Number(float(size) / 1e6) if size else None


def _seconds(timings: dict[str, float]) -> float:
    return timings["total"] - timings.get("references", 0)


def _validation(benchmark: Benchmark) -> Table:
    rows = [
        _named(row) | {benchmark.average_name: Number.mean_of(scores.values()), "Chosen": "yes" if row.chosen else "no"}
        for row in benchmark.rows
        if (scores := row.values("avg", section="validation"))
    ]
    notes = ["A method's settings are compared over the seeds that all of them have."]
    return Table("validation", "On validation images", rows, notes)


def _named(row: Row) -> dict[str, Entry]:
    unfinished = Number(row.unfinished, decimals=0) if row.unfinished else None
    return {"Method": row.label, "Seeds": Number(len(row.runs), decimals=0), "Unfinished": unfinished}


def _over_seeds(row: Row, read: Callable[[dict], float | None]) -> Number | None:
    return Number.mean_of(read(run.results) for run in row.runs.values())
