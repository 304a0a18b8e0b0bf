"""Which config fields and fingerprints decide a run's table (its benchmark) and its row in a report."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from c2prompt_jax.study.runs import Run

_BENCHMARK_FIELDS = (
    "data.",
    "backbone.",
    "scenario.",
    "federation.",
    "privacy.unit",
    "privacy.delta",
    "evaluation.test",
)
_IGNORED_FIELDS = (
    "seed",
    "data.path",
    "data.image_folder",
    "backbone.name",
    "origin.",
    "evaluation.task_free",
    "evaluation.references",
)
# Each value of these fields is a variant of the method, and is always reported. Any other field is a hyperparameter,
# of which validation data may choose one value.
VARIANTS = {
    "aggregator.rule": None,
    "federation.mode": "federated",
    "method.lcdc": True,
    "method.cpa": True,
    "method.all_classes": False,
    "method.pseudo_labels": False,
    "train.mixstyle": 0.0,
    "evaluation.novelty": None,
    "privacy.epsilon": None,
    "forked at round": None,
    "earlier rule": None,
}
_VARIANT_DEFAULTS_BY_METHOD = {"c2prompt_plus": {"method.lcdc": False, "method.cpa": False}}


def usual_variants(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The default of each variant field for this method. A row's label names only the values that differ."""
    return VARIANTS | _VARIANT_DEFAULTS_BY_METHOD.get(fields["method.name"], {})


def sources_of(run: Run) -> tuple[str, str]:
    """The names of a run's data and backbone, which match an unfinished run, without fingerprints, to its row."""
    return Path(run.fields["data.path"] or "").name, Path(run.fields["backbone.name"]).name


def key_of(fields: Mapping[str, Any]) -> str:
    return json.dumps(fields, sort_keys=True)


def split_fields(run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that decide a run's benchmark, and the fields that decide its row. Fingerprints replace paths."""
    fields = {name: value for name, value in run.fields.items() if not name.startswith(_IGNORED_FIELDS)}
    of_benchmark = _benchmark_fields(fields)
    of_row = {name: fields[name] for name in fields if name not in of_benchmark}
    of_row["forked at round"] = run.fields["origin.round"]
    if provenance := run.results.get("provenance"):
        dataset = provenance.get("dataset") or {
            "fingerprint": _digest([run.results["class_names"], run.fields["data.path"]])
        }
        of_benchmark |= {"images": dataset["fingerprint"], "weights": provenance["weights_fingerprint"]}
        of_benchmark["phases in all"] = len(run.results["accuracy"])
        of_row |= {
            f"{name}'s source": provenance[name]["fingerprint"]
            for name in ("aggregator", "method")
            if provenance.get(name)
        }
        if origins := list(_origins(provenance)):
            earlier = [
                {name: value for name, value in origin["fields"].items() if name != "seed"} for origin in origins
            ]
            protocols = sorted({key_of(_benchmark_fields(fields)) for fields in earlier})
            if run.fields["origin.round"] is None or len(protocols) > 1:  # A plain fork keeps its origin's benchmark.
                of_benchmark["earlier runs"] = _digest(protocols)
            of_row["earlier rule"] = origins[0]["aggregator"] and origins[0]["aggregator"]["name"]
            of_row["origin's source"] = _digest([earlier, [origin["aggregator"] for origin in origins]])
        if provenance["aggregator"]:
            of_row["aggregator.rule"] = provenance["aggregator"]["name"]
    return of_benchmark, of_row


def _benchmark_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in fields if name.startswith(_BENCHMARK_FIELDS) and name not in VARIANTS}


def _origins(later: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    while later := later.get("origin") or {}:
        yield later


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
