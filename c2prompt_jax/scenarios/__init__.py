"""Who holds which images in which phase, as plain data.

A scenario is a module with a `Settings` dataclass, `TASK_KNOWN`, which says whether a model is told a test image's
task, `check(settings, class_count)`, which needs no data, and `plan(settings, catalogue, seed)`.
"""

from importlib import import_module
from types import ModuleType

from c2prompt_jax.base.errors import unknown

NAMES = ("overlapping", "class_incremental", "domains")


def find(name: str) -> ModuleType:
    if name not in NAMES:
        raise unknown("scenario", str(name), NAMES)
    return import_module(f"{__name__}.{name}")
