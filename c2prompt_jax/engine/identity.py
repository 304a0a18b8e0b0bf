"""What makes two runs the same experiment: the config, the task plan, and the data, weights and rule."""

from collections.abc import Mapping
from typing import Any

from c2prompt_jax import config
from c2prompt_jax.aggregation import Aggregator
from c2prompt_jax.engine.experiment import Experiment
from c2prompt_jax.engine.fingerprints import describe_rule
from c2prompt_jax.messages import note
from c2prompt_jax.settings import Settings

FORMAT = 1

# Fingerprints stand for the first two, and references do not touch the federated run.
_FREE_FIELDS = ("data.path", "backbone.name", "evaluation.references")


def manifest_of(experiment: Experiment, aggregator: Aggregator | None) -> dict[str, Any]:
    settings, weights = experiment.settings, experiment.weights
    return {
        "format": FORMAT,
        "config": settings.to_dict(),
        "defaults": config.defaults_of(settings),
        "timeline": experiment.data.timeline.to_dict(),
        "data": {"fingerprint": experiment.data.fingerprint},
        "weights": {"fingerprint": weights.fingerprint, "revision": weights.revision, "folder": weights.folder},
        "aggregator": describe_rule(aggregator),
    }


def defining_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.experiment_fields(values).items() if name not in _FREE_FIELDS}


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
        if current[name] == defaults[name] != stored[name] == manifest["defaults"].get(name):
            note(f"The default of {name} is now {current[name]!r}, but this run keeps its {stored[name]!r}.")
            section, _, field = name.rpartition(".")
            (values[section] if section else values)[field] = stored[name]
    return config.resolve(values)


def config_differences(settings: Settings, manifest: Mapping[str, Any]) -> list[str]:
    # Resolving gives a field that did not exist yet its default, which is chosen to keep the old behaviour.
    current, stored = (defining_fields(each.to_dict()) for each in (settings, config.resolve(manifest["config"])))
    names = [name for name in current if name in stored and current[name] != stored[name]]
    return [f"{name} is {current[name]!r}, but was {stored[name]!r}" for name in names]


def content_differences(current: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    def plan(manifest: Mapping[str, Any]) -> Any:
        tasks = [{**task, "class_names": None, "name": None} for task in manifest["timeline"]["tasks"]]
        return {**manifest["timeline"], "class_names": None, "tasks": tasks}

    def rule(manifest: Mapping[str, Any]) -> str:
        return repr(manifest["aggregator"]["name"]) if manifest["aggregator"] else "the method's own"

    differences = []
    if current["weights"]["fingerprint"] != stored["weights"]["fingerprint"]:
        now, then = (manifest["config"]["backbone"]["name"] for manifest in (current, stored))
        differences.append(f"the weights differ (backbone.name is {now!r}, and was {then!r})")
    if current["data"] != stored["data"]:
        differences.append("the data differs: its images or labels are not those that the run started with")
    if plan(current) != plan(stored):
        differences.append("the task plan differs")
    if rule(current) != rule(stored):
        differences.append(f"the aggregator is {rule(current)}, but was {rule(stored)}")
    elif current["aggregator"] != stored["aggregator"]:
        differences.append(f"the source or settings of the aggregator {rule(current)} have changed")
    return differences
