"""One module for each method, with its `Settings` dataclass and `build(settings, federation)`.

A module may also have `SCENARIO_DEFAULTS`: for a scenario's name, the config fields that the method sets there.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from c2prompt_jax.errors import unknown

NAMES = ("c2prompt", "c2prompt_released", "powder")


def find(name: str) -> ModuleType:
    if name not in NAMES:
        raise unknown("method", str(name), NAMES)
    return import_module(f"{__name__}.{name}")


def defaults(name: str, scenario: str) -> dict[str, Any]:
    return dict(getattr(find(name), "SCENARIO_DEFAULTS", {}).get(scenario, {}))
