"""One module for each method, with its `Settings` dataclass and `build(settings, federation)`."""

from importlib import import_module
from types import ModuleType

from c2prompt_jax.errors import unknown

NAMES = ("c2prompt", "c2prompt_released", "powder")


def find(name: str) -> ModuleType:
    if name not in NAMES:
        raise unknown("method", str(name), NAMES)
    return import_module(f"{__name__}.{name}")
