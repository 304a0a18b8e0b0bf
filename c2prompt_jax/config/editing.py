"""Opens a config by its name or file, and sets its fields."""

import inspect
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from c2prompt_jax import scenarios
from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.names import CONFIGS, shipped_names
from c2prompt_jax.base.settings import FAST_FIELDS
from c2prompt_jax.config.resolving import flatten, method_name
from c2prompt_jax.config.rule_choice import fields_of, same_rule
from c2prompt_jax.methods import Method


def get_config(
    name: str | os.PathLike[str], method: str | type[Method] | None = None, scenario: str | None = None
) -> ConfigDict:
    """A shipped config by name, or the config of a Python file that defines `get_config(method)`.

    Another `scenario` can be asked of a config whose function takes that argument, as `folder`'s does.

    >>> get_config("quickstart", method="powder").backbone.name
    'facebook/dinov2-small'
    """
    file = locate_config(os.fspath(name))
    with running(file, "config") as defined:
        build = defined.get("get_config")
        options = {"scenario": _scenario_name(scenario)} if scenario and build and _takes_scenario(build) else {}
        config = build and build(*([] if method is None else [method_name(method)]), **options)
    if not isinstance(config, ConfigDict):
        raise C2PromptError(f"{file} must be a Python file whose get_config(method) returns a ConfigDict.")
    if scenario:
        set_field(config, "scenario.name", _scenario_name(scenario))  # Refuses it, if the config has another.
    return config


def configured(name: str, method: str | None, fields: Mapping[str, Any]) -> ConfigDict:
    """A config with the given fields set, by dotted name."""
    config = get_config(name, method, fields.get("scenario.name"))
    # A rule's settings are fields only once the rule is set.
    for field, value in sorted(fields.items(), key=lambda item: item[0] != "aggregator.rule"):
        set_field(config, field, value)
    return config


def fast(config: ConfigDict) -> ConfigDict:
    """A copy of the config with the settings of `--fast`, which change the experiment so that it trains faster.

    >>> fast(get_config("imagenet_r")).train.query_view
    'test'
    """
    changed = ConfigDict(config.to_dict(), type_safe=False)
    for field, value in FAST_FIELDS.items():
        set_field(changed, field, value)
    return changed


def fields_in(config: ConfigDict) -> dict[str, Any]:
    """The config's values by dotted name. A setting of the aggregation rule that has not been set is None."""
    fields = {"aggregator.rule": None} | flatten(config.to_dict())
    return {f"aggregator.{name}": None for name in fields_of(fields["aggregator.rule"])} | fields


def set_field(config: ConfigDict, field: str, value: Any) -> None:
    """Sets an existing field, by dotted name. Changing `aggregator.rule` drops the previous rule's settings."""
    fields = fields_in(config)
    if field == "aggregator.rule":
        if not same_rule(value, fields[field]):
            config.aggregator = ConfigDict({"rule": value}, type_safe=False)
        return
    if field not in fields:
        section = field.partition(".")[0] + "."
        raise unknown("config field", field, [name for name in fields if name.startswith(section)] or fields)
    if field == "method.name" and value != fields[field]:
        raise C2PromptError(f"A method brings settings of its own, so choose it as --config=CONFIG:{value}.")
    if field == "scenario.name" and (value := _scenario_name(value)) != fields[field]:
        raise C2PromptError(
            f"This config is for the {fields[field]} scenario. For your own images, --config=folder takes any "
            f"scenario.name, as does get_config('folder', method, {value!r}). A config file of your own can start from "
            f"base_config(method, {value!r})."
        )
    *sections, name = field.split(".")
    for section in sections:
        config = config[section]
    with config.ignore_type():
        config[name] = value


def _scenario_name(typed: Any) -> str:
    name = re.sub(r"[ -]", "_", str(typed).strip().lower())
    scenarios.find(name)
    return name


def _takes_scenario(build: Callable[..., Any]) -> bool:
    return "scenario" in inspect.signature(build).parameters


@contextmanager
def running(file: Path, kind: str) -> Iterator[dict[str, Any]]:
    """Runs a user's Python file, and yields its global names.

    A failure in the file, or in the `with` block, becomes an error that gives the file's line.
    """
    try:
        with _importing_from(file.absolute().parent):
            yield runpy.run_path(str(file))
    except C2PromptError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f" on line {lines[-1]}" if lines else ""
        raise C2PromptError(f"The {kind} file {file} failed{where}: {type(error).__name__}: {error}") from error


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Lets a user's file import modules from its folder. They are forgotten afterwards, so that edits take effect."""
    known = set(sys.modules)
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - known:
            top, file = name.partition(".")[0], Path(getattr(sys.modules[name], "__file__", None) or "")
            if top not in known and (file == folder / f"{top}.py" or folder / top in file.parents):
                del sys.modules[name]


def locate_config(name: str) -> Path:
    """The file of a config that is given by its path or by its shipped name."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    if name.endswith(".py") or os.sep in name:
        raise C2PromptError(f"The config file {name} does not exist. Shipped configs: {', '.join(shipped_names())}.")
    if name.lower() not in shipped_names():
        raise unknown("config", name, shipped_names())
    return CONFIGS / f"{name.lower()}.py"
