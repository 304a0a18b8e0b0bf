"""One table over several benchmarks, with a row for each method and a column for each β or dataset."""

from collections import Counter

from c2prompt_jax.study.display_names import Label
from c2prompt_jax.study.groups import Benchmark, Row
from c2prompt_jax.study.labels import labels_of
from c2prompt_jax.study.metric_columns import Column, title_in
from c2prompt_jax.study.tables import Entry, Number, Table, convention_of, legend


def overview_table(benchmarks: list[Benchmark], columns: list[Column], convention: str | None) -> Table:
    """It has no rows unless there are several benchmarks."""
    rows: dict[Label, dict[str, Entry]] = {}
    better, meanings, bounds = {}, {}, set()
    for benchmark in benchmarks if len(benchmarks) > 1 else ():
        for column in columns:
            title = benchmark.heading + f": {title_in(benchmark, column)}" * (len(columns) > 1)
            better[title], meanings[title_in(benchmark, column)] = column.better, column
            for label, row in _by_variant(benchmark.shown).items():
                values = (column.read(run, convention_of(benchmark, convention)) for run in row.runs.values())
                rows.setdefault(label, {"Method": label})[title] = Number.mean_of(values)
                bounds.update([label] * row.is_bound)
    seeds = sorted({len(row.runs) for benchmark in benchmarks for row in benchmark.shown})
    conventions = " or ".join(sorted({convention_of(benchmark, convention) for benchmark in benchmarks}))
    notes = [
        f"Percent, in the {conventions} convention. "
        f"Mean ± standard deviation over {' or '.join(map(str, seeds))} seed{'s' * (seeds != [1])}.",
        legend(meanings),
    ]
    return Table(
        "overview",
        "Overview",
        list(rows.values()),
        notes,
        better,
        [index for index, label in enumerate(rows) if label in bounds],
    )


def _by_variant(rows: list[Row]) -> dict[Label, Row]:
    """Validation may choose other settings on each benchmark, so a label names them only where it has to."""
    variants = [labels_of([row.fields])[0] for row in rows]
    counts = Counter(variants)
    return {
        Label.of(variant, row.fields, row.label.display != row.label) if counts[variant] == 1 else row.label: row
        for variant, row in zip(variants, rows, strict=True)
    }
