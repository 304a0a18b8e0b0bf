"""Gives a config its defaults, and validates it."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from c2prompt_jax import methods, scenarios
from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.schema import Seed, parse_section, parse_value
from c2prompt_jax.base.settings import (
    BackboneSettings,
    DataSettings,
    EvaluationSettings,
    FederationSettings,
    OriginSettings,
    PrivacySettings,
    RuntimeSettings,
    Settings,
    TrainSettings,
)
from c2prompt_jax.config.optimizer_choice import parse_train
from c2prompt_jax.config.rule_choice import RuleChoice
from c2prompt_jax.methods import Method
from c2prompt_jax.methods.registry import class_to_run


def base_config(method: str | type[Method] = "c2prompt", scenario: str = "overlapping") -> ConfigDict:
    """Every field at its default, for a config file to start from. A method's defaults depend on the scenario.

    >>> base_config("powder").train.batch_size
    64
    """
    return ConfigDict(
        {"seed": 0, **_defaults(method_name(method), scenario), "aggregator": {"rule": None}}, type_safe=False
    )


def resolve(config: ConfigDict | Mapping[str, Any]) -> Settings:
    """Validates a config. A field that it lacks takes its default."""
    if not isinstance(config, ConfigDict | Mapping):
        raise C2PromptError(f"Expected a config, such as get_config('quickstart') gives, but got {config!r}.")
    values = config.to_dict() if isinstance(config, ConfigDict) else dict(config)
    seed = parse_value(Seed, values.pop("seed", 0), "seed")
    for name, section in values.items():
        if name not in Settings.__dataclass_fields__:
            raise unknown("config field", name, Settings.__dataclass_fields__)
        if not isinstance(section, Mapping):
            raise C2PromptError(f"{name} is a group of fields, but was set to {section!r}.")
    method = values.get("method", {}).get("name", "c2prompt")
    scenario = values.get("scenario", {}).get("name", "overlapping")
    defaults = _defaults(method, scenario)
    given = {name: {**section, **values.get(name, {})} for name, section in defaults.items()}
    sections: dict[str, Any] = {
        name: parse_train(given[name]) if name == "train" else parse_section(section, given[name], name)
        for name, section in _sections(method, scenario).items()
    }
    if not class_to_run(method, sections["privacy"].is_on).trains:
        sections["train"] = dataclasses.replace(sections["train"], augment="none")
    return Settings(seed, aggregator=RuleChoice.parse(values.get("aggregator", {})), **sections)


def resolve_stored(stored: Mapping[str, Any]) -> Settings:
    return resolve(as_trusted(stored))


def as_trusted(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config without its rule, of which it has only the name, and without most of `runtime`.

    It may be a colleague's, whose cache holds programs and whose mirror and coordinator are hosts.
    """
    runtime = {name: value for name, value in stored.get("runtime", {}).items() if name in ("precision", "quiet")}
    return {**stored, "aggregator": {}, "runtime": runtime}


def defaults_of(settings: Settings) -> dict[str, Any]:
    """The default of each field, under the method and scenario of `settings`."""
    return experiment_fields(base_config(settings.method.name, settings.scenario.name).to_dict())


def digest_of(settings: Settings, name_path: Callable[[Path], str] = os.path.relpath, **more: Any) -> str:
    """A short name for an experiment, from the fields that were changed and anything `more`."""
    defaults, fields = defaults_of(settings), experiment_fields(settings.to_dict())
    changed = {name: value for name, value in fields.items() if value != defaults.get(name)}
    changed.pop("evaluation.references", None)
    for field in ("data.path", "backbone.name", "origin.workdir"):
        if field in changed and (path := Path(changed[field]).expanduser()).exists():
            changed[field] = name_path(path)
    return hashlib.sha256(json.dumps(changed | more, sort_keys=True).encode()).hexdigest()[:8]


def experiment_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """Every field by dotted name, except those under `runtime`."""
    return {name: value for name, value in flatten(values).items() if not name.startswith("runtime.")}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by dotted name, with tuples as the lists that JSON makes of them."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = list(value) if isinstance(value, tuple) else value
    return flat


def _sections(method: str, scenario: str) -> dict[str, Any]:
    return {
        "data": DataSettings,
        "backbone": BackboneSettings,
        "scenario": scenarios.find(scenario).Settings,
        "train": TrainSettings,
        "method": methods.find(method).Settings,
        "federation": FederationSettings,
        "privacy": PrivacySettings,
        "origin": OriginSettings,
        "evaluation": EvaluationSettings,
        "runtime": RuntimeSettings,
    }


def method_name(method: str | type[Method]) -> str:
    return method if isinstance(method, str) else str(methods.register(method).Settings().name)


def _defaults(method: str, scenario: str) -> dict[str, dict[str, Any]]:
    defaults = {name: dataclasses.asdict(section()) for name, section in _sections(method, scenario).items()}
    kind, task_known = methods.find(method), scenarios.find(scenario).TASK_KNOWN
    for field, value in {**kind.config_defaults, **({} if task_known else kind.task_free_defaults)}.items():
        section, _, name = field.partition(".")
        defaults[section][name] = value
    return defaults
