"""What makes two runs the same experiment: the config, the task plan, and the data, weights and rule."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from c2prompt_jax import config
from c2prompt_jax.backbone.loading import Weights
from c2prompt_jax.backends.prepared_data import PreparedData
from c2prompt_jax.backends.sites.declared_data import DeclaredData
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.config.fingerprints import describe_method
from c2prompt_jax.federation.privacy.accounting import Releases
from c2prompt_jax.scenarios.timeline import Timeline
from c2prompt_jax.store.lineage import Lineage

FORMAT = 3

# Fingerprints stand for the first four, and references do not touch the federated run.
_FREE_FIELDS = ("data.path", "data.image_folder", "backbone.name", "origin.workdir", "evaluation.references")


def manifest_of(
    settings: Settings,
    weights: Weights,
    data: PreparedData,
    lineage: Lineage,
    rule: dict[str, str] | None,
    stable_slots: bool,
    releases: Sequence[Releases] = (),
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "config": settings.to_dict(),
        "defaults": config.defaults_of(settings),
        "timeline": data.timeline.to_dict(),
        "data": {"fingerprint": data.fingerprint, **data.unlabelled_fingerprint},
        "colour": data.has_colour,
        "weights": weights.description(),
        "aggregator": rule,
        "method": describe_method(settings.method.name),
        "lineage": asdict(lineage),
        "stable_slots": stable_slots,
        **({"sites": data.roster.to_dict()} if isinstance(data, DeclaredData) else {}),
        **({"releases": list(map(asdict, releases))} if releases else {}),
    }


def defining_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that make an experiment. The rule's name is left out, since its fingerprint is compared."""
    fields = config.experiment_fields(values)
    return {name: value for name, value in fields.items() if name not in (*_FREE_FIELDS, "aggregator.rule")}


def identity_of(manifest: Mapping[str, Any]) -> list[Any]:
    return [
        defining_fields(manifest["config"]),
        manifest["data"],
        manifest["weights"]["fingerprint"],
        manifest["aggregator"],
    ]


def with_stored_defaults(settings: Settings, manifest: Mapping[str, Any]) -> Settings:
    """A field that was left at its default then and now keeps its stored value, though the default has changed."""
    current, stored = defining_fields(settings.to_dict()), defining_fields(manifest["config"])
    if any(current[name] != stored[name] for name in ("method.name", "scenario.name")):
        return settings
    values, defaults = settings.to_dict(), config.defaults_of(settings)
    for name in current.keys() & stored.keys():
        if name in defaults and current[name] == defaults[name] != stored[name] == manifest["defaults"].get(name):
            note(f"The default of {name} is now {current[name]!r}, but this run keeps its {stored[name]!r}.")
            section, _, field = name.rpartition(".")
            (values[section] if section else values)[field] = stored[name]
    return replace(config.resolve_stored(values), aggregator=settings.aggregator, runtime=settings.runtime)


def config_differences(settings: Settings, manifest: Mapping[str, Any]) -> dict[str, str]:
    """A sentence for each field that differs, by its dotted name."""
    if (now := settings.method.name) != (then := manifest["config"]["method"]["name"]):
        return {"method.name": f"method.name is {now!r}, but was {then!r}"}
    # Resolving gives a field that did not exist yet its default, which is chosen to keep the old behaviour.
    completed = config.resolve_stored(manifest["config"]).to_dict() | {
        "aggregator": manifest["config"].get("aggregator", {})
    }
    current, stored = defining_fields(settings.to_dict()), defining_fields(completed)
    names = [name for name in current if name in stored and current[name] != stored[name]]
    return {name: f"{name} is {current[name]!r}, but was {stored[name]!r}" for name in names}


def content_differences(current: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    def plan(manifest: Mapping[str, Any]) -> Any:
        timeline = Timeline.from_dict(manifest["timeline"]).to_dict()  # Fills in what an earlier format lacks.
        tasks = [{**task, "class_names": None, "name": None} for task in timeline["tasks"]]
        return {**timeline, "class_names": None, "tasks": tasks}

    def rule(manifest: Mapping[str, Any]) -> str:
        return repr(manifest["aggregator"]["name"]) if manifest["aggregator"] else "the method's own"

    differences = []
    if current["weights"]["fingerprint"] != stored["weights"]["fingerprint"]:
        now, then = (manifest["config"]["backbone"]["name"] for manifest in (current, stored))
        differences.append(f"the weights differ (backbone.name is {now!r}, and was {then!r})")
    if current["weights"].get("by_client") != stored["weights"].get("by_client"):
        differences.append("the weights of backbone.by_client differ")
    if current["data"] != stored["data"]:
        differences.append("the data differs: its images or labels are not those that the run started with")
    if plan(current) != plan(stored):
        differences.append("the task plan differs")
    if rule(current) != rule(stored):
        differences.append(f"the aggregator is {rule(current)}, but was {rule(stored)}")
    elif current["aggregator"] != stored["aggregator"]:
        differences.append(f"the source or settings of the aggregator {rule(current)} have changed")
    if current["lineage"]["origin"] != stored.get("lineage", {}).get("origin"):
        differences.append("the run that it starts from, origin.workdir, is another experiment")
    if current["method"] != stored.get("method"):
        differences.append(f"the source of the method {current['config']['method']['name']} has changed")
    return differences
