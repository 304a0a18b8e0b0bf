"""Sorts runs into what may be compared, and what may be averaged.

A *benchmark* is one dataset, backbone and protocol. Within it, a *row* is the runs that differ only in their seeds.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from c2prompt_jax.study.runs import Run

_OF_THE_BENCHMARK = ("data.", "backbone.", "scenario.", "federation.")
_OF_NO_CONSEQUENCE = ("seed", "data.path", "backbone.name", "origin.", "evaluation.")
# These make another contender, where any other field makes another setting of the same one.
VARIANTS = {
    "aggregator.rule": None,
    "federation.mode": "federated",
    "method.lcdc": True,
    "method.cpa": True,
    "forked at round": None,
    "earlier rule": None,
}


@dataclass
class Row:
    fields: dict[str, Any]
    runs: dict[int, Run] = field(default_factory=dict)  # Finished, by seed.
    unfinished: int = 0
    label: str = ""
    code: list[str] | None = None  # The fingerprints that tell it from a row with the same settings.
    chosen: bool = True  # False if validation data prefers another setting.

    @property
    def first(self) -> Run:
        return self.runs[min(self.runs)]

    @property
    def trains(self) -> bool:
        return any(entry["loss"] is not None for entry in self.first.results["rounds"])

    def values(self, name: str, convention: str = "defined", section: str | None = None) -> dict[int, float]:
        found = {seed: run.metric(name, convention, section) for seed, run in self.runs.items()}
        return {seed: value for seed, value in found.items() if value is not None}


@dataclass
class Benchmark:
    fields: dict[str, Any]
    rows: list[Row]
    title: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def shown(self) -> list[Row]:
        """The rows whose test figures are reported."""
        return [row for row in self.rows if row.chosen and row.runs]

    @property
    def sample(self) -> Run:
        return self.shown[0].first

    @property
    def average_name(self) -> str:
        return {"class_incremental": "FAA", "domains": "ACC"}.get(self.fields["scenario.name"], "Avg")


def benchmarks_of(runs: list[Run]) -> list[Benchmark]:
    finished: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if run.results:
            finished[key_of(_split(run)[0])].append(run)
    benchmarks = [_benchmark(members) for members in finished.values()]
    for run in runs:
        if run.fields and not run.results:
            of_benchmark, of_row = _split(run)
            fitting = [each for each in benchmarks if of_benchmark.items() <= each.fields.items()]
            rows = [row for each in fitting for row in each.rows if _sources(run) == _sources(row.first)]
            for row in [row for row in rows if of_row.items() <= row.fields.items()][:1]:
                row.unfinished += 1
    differing = differing_fields([each.fields for each in benchmarks])
    for each in benchmarks:
        fields = each.sample.fields
        name = "{data}, {scenario}, {backbone} at {size} px".format(
            size=fields["backbone.image_size"],
            **{part: fields[f"{part}.name"] for part in ("data", "scenario", "backbone")},
        )
        name += f"; data.path={fields['data.path']}" if "images" in differing and fields["data.path"] else ""
        named = ("data.name", "scenario.name", "backbone.image_size")
        each.title = name + _described(each.fields, [key for key in differing if key not in named], "; ", short=False)
    return benchmarks


def _sources(run: Run) -> tuple[str, str]:
    """The names of its data and backbone, for where their fingerprints are not known or say nothing to a reader."""
    return Path(run.fields["data.path"] or "").name, Path(run.fields["backbone.name"]).name


def key_of(fields: Mapping[str, Any]) -> str:
    return json.dumps(fields, sort_keys=True)


def _split(run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
    """What decides a run's benchmark, and what its row. Contents stand for paths."""
    fields = {name: value for name, value in run.fields.items() if not name.startswith(_OF_NO_CONSEQUENCE)}
    of_benchmark = _of_the_benchmark(fields)
    of_row = {name: fields[name] for name in fields if name not in of_benchmark}
    of_row["forked at round"] = run.fields["origin.round"]
    if made := run.results.get("provenance"):
        dataset = made.get("dataset") or {"fingerprint": _digest([run.results["class_names"], run.fields["data.path"]])}
        of_benchmark |= {"images": dataset["fingerprint"], "weights": made["weights_fingerprint"]}
        of_benchmark["phases in all"] = len(run.results["accuracy"])
        of_row |= {f"{name}'s source": made[name]["fingerprint"] for name in ("aggregator", "method") if made.get(name)}
        if origins := list(_origins(made)):
            earlier = [
                {name: value for name, value in origin["fields"].items() if name != "seed"} for origin in origins
            ]
            protocols = [
                _of_the_benchmark(fields)
                for fields in earlier
                if _of_the_benchmark(fields) != _of_the_benchmark(earlier[0])
            ]
            if run.fields["origin.round"] is None or protocols:
                of_benchmark["earlier runs"] = _digest([_of_the_benchmark(earlier[0]), *protocols])
            of_row["earlier rule"] = origins[0]["aggregator"] and origins[0]["aggregator"]["name"]
            of_row["origin's source"] = _digest([earlier, [origin["aggregator"] for origin in origins]])
        if made["aggregator"]:
            of_row["aggregator.rule"] = made["aggregator"]["name"]
    return of_benchmark, of_row


def _of_the_benchmark(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in fields if name.startswith(_OF_THE_BENCHMARK) and name not in VARIANTS}


def _origins(later: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    while later := later.get("origin") or {}:
        yield later


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _benchmark(runs: list[Run]) -> Benchmark:
    rows: dict[str, Row] = {}
    notes = []
    for run in runs:
        row = rows.setdefault(key_of(fields := _split(run)[1]), Row(fields))
        if row.runs.setdefault(run.seed, run) is not run:
            notes.append(f"{run.name} repeats {row.runs[run.seed].name}, seed and all, so it is left out.")
    listed = sorted(rows.values(), key=_order)
    _label(listed)
    notes += _choose(listed)
    if len(precisions := sorted({run.results["provenance"]["precision"] for run in runs})) > 1:
        notes.append(f"Some runs were in {' and some in '.join(precisions)}.")
    if len(runs) > 1 and "dataset" not in runs[0].results["provenance"]:
        notes.append("An earlier release wrote these runs, so their data is known only by its path and class names.")
    trained = [row.fields for row in listed if row.trains]
    if unequal := [name for name in differing_fields(trained) if name.startswith("train.")]:
        notes.append(f"The methods or their settings differ in {', '.join(unequal)}.")
    return Benchmark(_split(runs[0])[0], listed, notes=notes)


def _order(row: Row) -> list[tuple[str, float, str]]:
    """By method, then by variant, then by settings, with numbers as numbers."""
    names = dict.fromkeys(name for name in ("method.name", *VARIANTS, *sorted(row.fields)) if name in row.fields)
    values = {name: None if row.fields[name] == VARIANTS.get(name) else row.fields[name] for name in names}
    return [
        (name, value, "") if isinstance(value, int | float) else (name, -np.inf, str(value or ""))
        for name, value in values.items()
    ]


def labels_of(all_fields: list[dict[str, Any]]) -> list[str]:
    """The method, and whatever sets some fields apart from the others of that method and rule."""

    def label(fields: dict[str, Any]) -> str:
        kin = [
            other
            for other in all_fields
            if all(other[name] == fields[name] for name in ("method.name", "aggregator.rule"))
        ]
        variants = [name for name, usual in VARIANTS.items() if fields.get(name, usual) != usual]
        settings = [name for name in differing_fields(kin) if name not in VARIANTS and not name.endswith("'s source")]
        return str(fields["method.name"]) + _described(fields, variants + settings, " ", short=True)

    return list(map(label, all_fields))


def _label(rows: list[Row]) -> None:
    for row, label in zip(rows, labels_of([row.fields for row in rows]), strict=True):
        row.label = label
    repeated = Counter(row.label for row in rows)
    for row in rows:
        if repeated[row.label] > 1:  # The same name for other code.
            row.code = [value for name, value in row.fields.items() if name.endswith("'s source")]
            row.label += f" [{row.first.name}]"


def _choose(rows: list[Row]) -> Iterator[str]:
    """Among the settings of a contender, by mean validation accuracy over the seeds that all of them have."""
    contenders: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        identity = ("method.name", *VARIANTS)
        contenders[key_of({name: row.fields.get(name) for name in identity} | {"code": row.code})].append(row)
    for candidates in contenders.values():
        scores = [row.values("avg", section="validation") for row in candidates]
        if seeds := set.intersection(*map(set, scores)):
            best = np.argmax([np.mean([score[seed] for seed in seeds]) for score in scores])
            for index, row in enumerate(candidates):
                row.chosen = index == best
        elif any(scores):
            yield f"The settings of {candidates[0].fields['method.name']} share no seed yet, so none has been chosen."


def differing_fields(all_fields: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for fields in all_fields for name in fields)
    return [name for name in names if len({json.dumps(fields[name]) for fields in all_fields if name in fields}) > 1]


def _described(fields: dict[str, Any], names: Iterable[str], lead: str, short: bool) -> str:
    def shown(name: str) -> str:
        value = str(fields[name])
        value = value[-8:] if name in ("images", "weights", "earlier runs") else value
        return f"{name.rpartition('.')[2] if short else name}={value}"

    parts = [shown(name) for name in names if name in fields]
    return lead + ", ".join(parts) if parts else ""
