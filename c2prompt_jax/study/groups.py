"""Sorts runs into what may be compared, and what may be averaged.

A *benchmark* is one dataset, backbone and protocol. Within it, a *row* is the runs that differ only in their seeds.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from c2prompt_jax.base.messages import some
from c2prompt_jax.runner.display import AVERAGE_NAMES
from c2prompt_jax.study.display_names import Label, dataset_name, scenario_name
from c2prompt_jax.study.keys import VARIANTS, key_of, sources_of, split_fields, usual_variants
from c2prompt_jax.study.labels import described, differing_fields, labels_of
from c2prompt_jax.study.runs import Run

_IN_EVERY_TITLE = (
    "data.name",
    "scenario.name",
    "scenario.beta",
    "backbone.image_size",
    "evaluation.test",
    "privacy.unit",
)


@dataclass
class Row:
    fields: dict[str, Any]
    runs: dict[int, Run] = field(default_factory=dict)  # Finished, by seed.
    unfinished: int = 0
    label: Label = field(default_factory=Label)
    code: list[str] | None = None  # Source fingerprints, set if another row has the same settings but other code.
    chosen: bool = True  # False if validation data prefers another setting.

    @property
    def first(self) -> Run:
        return self.runs[min(self.runs)]

    @property
    def trains(self) -> bool:
        return any(entry["loss"] is not None for entry in self.first.results["rounds"])

    @property
    def is_bound(self) -> bool:
        return bool(self.fields["federation.mode"] != "federated")

    def values(self, name: str, convention: str = "defined", section: str | None = None) -> dict[int, float]:
        found = {seed: run.metric(name, convention, section) for seed, run in self.runs.items()}
        return {seed: value for seed, value in found.items() if value is not None}


@dataclass
class Benchmark:
    fields: dict[str, Any]
    rows: list[Row]
    title: str = ""
    csv_title: str = ""  # By field names. Programs read it, so its form stays.
    heading: str = ""  # What tells it from the other benchmarks of a report.
    notes: list[str] = field(default_factory=list)

    @property
    def shown(self) -> list[Row]:
        """The rows that are reported. A table of test accuracy omits the settings that validation did not choose."""
        return [row for row in self.rows if row.runs and (row.chosen or self.split == "validation")]

    @property
    def split(self) -> str:
        return "test" if self.fields["evaluation.test"] else "validation"

    @property
    def sample(self) -> Run:
        return self.shown[0].first

    @property
    def has_own_sites(self) -> bool:
        """If so, the data says who holds what, and the scenario's partition was not used."""
        return bool(self.sample.results["provenance"].get("own_sites"))

    @property
    def task_wording(self) -> str:
        return "task given" if self.sample.results.get("task_known", True) else "no task"

    @property
    def average_name(self) -> str:
        return AVERAGE_NAMES.get(self.fields["scenario.name"], "Avg")


def benchmarks_of(runs: list[Run], display_names: bool = True) -> list[Benchmark]:
    finished: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if run.results:
            finished[key_of(split_fields(run)[0])].append(run)
    benchmarks = [_benchmark(members, display_names) for members in finished.values()]
    for run in runs:
        if run.fields and not run.results:
            of_benchmark, of_row = split_fields(run)
            fitting = [each for each in benchmarks if of_benchmark.items() <= each.fields.items()]
            rows = [row for each in fitting for row in each.rows if sources_of(run) == sources_of(row.first)]
            for row in [row for row in rows if of_row.items() <= row.fields.items()][:1]:
                row.unfinished += 1
    _name(benchmarks)
    return benchmarks


def _name(benchmarks: list[Benchmark]) -> None:
    differing = differing_fields([each.fields for each in benchmarks])
    further = [key for key in differing if key not in _IN_EVERY_TITLE]
    parts = [_title_parts(each) for each in benchmarks]
    for each, own in zip(benchmarks, parts, strict=True):
        path = each.sample.fields["data.path"]
        each.title = ", ".join(filter(None, own)) + (f"; data.path={path}" if "images" in differing and path else "")
        each.title += described(each.fields, further, "; ", short=False)
        each.csv_title = _csv_title(each, differing)
        distinct = [part for part, *others in zip(own, *parts, strict=True) if set(others) != {part}]
        each.heading = ", ".join(filter(None, distinct))
    repeated = Counter(each.heading for each in benchmarks)
    for each in benchmarks:
        if repeated[each.heading] > 1 or not each.heading:
            alike = [other for other in benchmarks if _title_parts(other) == _title_parts(each)]
            keys = differing_fields([other.fields for other in alike])
            each.heading += described(each.fields, keys, ", " * bool(each.heading), short=True)
            each.heading = each.heading or each.title


def _csv_title(benchmark: Benchmark, differing: list[str]) -> str:
    fields = benchmark.sample.fields
    name = ", ".join(fields[f"{part}.name"] for part in ("data", "scenario", "backbone"))
    name += f" at {fields['backbone.image_size']} px"
    name += f"; data.path={fields['data.path']}" if "images" in differing and fields["data.path"] else ""
    name += ", on validation images" * (benchmark.split == "validation")
    name += f", private for each {fields['privacy.unit']}" * bool(benchmark.sample.results.get("privacy"))
    further = [key for key in differing if key not in _IN_EVERY_TITLE or key == "scenario.beta"]
    return name + described(benchmark.fields, further, "; ", short=False)


def _title_parts(benchmark: Benchmark) -> list[str | None]:
    fields, results = benchmark.sample.fields, benchmark.sample.results
    is_partitioned = not benchmark.has_own_sites and fields.get("scenario.beta") is not None
    return [
        dataset_name(fields),
        scenario_name(fields),
        f"{len(results['tasks'])} task{'s' * (len(results['tasks']) != 1)}",
        f"{len(results['client_metrics'])} client{'s' * (len(results['client_metrics']) != 1)}",
        f"β = {fields['scenario.beta']:g}" if is_partitioned else None,
        f"{fields['backbone.name']} at {fields['backbone.image_size']} px",
        "on validation images" if benchmark.split == "validation" else None,
        f"private for each {fields['privacy.unit']}" if results.get("privacy") else None,
    ]


def _benchmark(runs: list[Run], display_names: bool) -> Benchmark:
    rows: dict[str, Row] = {}
    notes = []
    for run in runs:
        row = rows.setdefault(key_of(fields := split_fields(run)[1]), Row(fields))
        if row.runs.setdefault(run.seed, run) is not run:
            notes.append(f"{run.name} repeats {row.runs[run.seed].name}, seed and all, so it is left out.")
    listed = sorted(rows.values(), key=_order)
    _label(listed, display_names)
    notes += _choose(listed)
    if len(precisions := sorted({run.results["provenance"]["precision"] for run in runs})) > 1:
        notes.append(f"Some runs were in {' and some in '.join(precisions)}.")
    if len(runs) > 1 and "dataset" not in runs[0].results["provenance"]:
        notes.append("An earlier release wrote these runs, so their data is known only by its path and class names.")
    if missed := [
        run.name for run in runs if any(each["absent"] for each in (run.results.get("sites") or {}).get("tests", ()))
    ]:
        notes.append(f"A site missed a test in {some(missed)}. Those scores are over fewer images, or are in no mean.")
    trained = [row.fields for row in listed if row.trains]
    if unequal := [name for name in differing_fields(trained) if name.startswith("train.")]:
        notes.append(f"The methods or their settings differ in {', '.join(unequal)}.")
    return Benchmark(split_fields(runs[0])[0], listed, notes=notes)


def _order(row: Row) -> list[tuple[str, float, str]]:
    """By method, then by variant, then by settings, with numbers as numbers."""
    names = dict.fromkeys(name for name in ("method.name", *VARIANTS, *sorted(row.fields)) if name in row.fields)
    usual = usual_variants(row.fields)
    values = {name: None if row.fields[name] == usual.get(name) else row.fields[name] for name in names}
    return [
        (name, value, "") if isinstance(value, int | float) else (name, -np.inf, str(value or ""))
        for name, value in values.items()
    ]


def _label(rows: list[Row], display_names: bool) -> None:
    labels = labels_of([row.fields for row in rows])
    repeated = Counter(labels)
    for row, label in zip(rows, labels, strict=True):
        if repeated[label] > 1:  # The same settings, but different source code.
            row.code = [value for name, value in row.fields.items() if name.endswith("'s source")]
            label += f" [{row.first.name}]"
        row.label = Label.of(label, row.fields, display_names)


def _choose(rows: list[Row]) -> Iterator[str]:
    """Marks the best hyperparameters of each method and variant as `chosen`, and yields a note where it cannot.

    The best have the highest mean validation accuracy, over the seeds that all the candidates have finished.
    """
    rows_by_variant: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        identity = ("method.name", *VARIANTS)
        rows_by_variant[key_of({name: row.fields.get(name) for name in identity} | {"code": row.code})].append(row)
    for candidates in rows_by_variant.values():
        scores = [row.values("avg", section="validation") for row in candidates]
        if seeds := set.intersection(*map(set, scores)):
            best = np.argmax([np.mean([score[seed] for seed in seeds]) for score in scores])
            for index, row in enumerate(candidates):
                row.chosen = index == best
        elif any(scores):
            yield f"The settings of {candidates[0].fields['method.name']} share no seed yet, so none has been chosen."
