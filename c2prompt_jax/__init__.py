"""Federated continual learning with prompts, in JAX.

Names are imported when first used, so that the command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from c2prompt_jax.version import __version__ as __version__

if TYPE_CHECKING:
    from c2prompt_jax import aggregation, distributions, losses, methods, metrics, partition, testing
    from c2prompt_jax.base.errors import C2PromptError
    from c2prompt_jax.config import base_config, fast, get_config
    from c2prompt_jax.data.own.arrays import Arrays
    from c2prompt_jax.deployment import flower_apps
    from c2prompt_jax.federation.state import RunState
    from c2prompt_jax.inference.model import Model
    from c2prompt_jax.runner.audit import Attack, audit
    from c2prompt_jax.runner.engine import RoundLog
    from c2prompt_jax.runner.recording import Recording, Replay
    from c2prompt_jax.runner.results import Result
    from c2prompt_jax.runner.run import fork, run
    from c2prompt_jax.runner.simulation import Simulation
    from c2prompt_jax.runner.stored_model import export, load
    from c2prompt_jax.study.reports import Report, report
    from c2prompt_jax.study.sweeps import Cell, sweep
    from c2prompt_jax.testing.machine_check import check

__all__ = [
    "Arrays",
    "Attack",
    "C2PromptError",
    "Cell",
    "Model",
    "Recording",
    "Replay",
    "Report",
    "Result",
    "RoundLog",
    "RunState",
    "Simulation",
    "aggregation",
    "audit",
    "base_config",
    "check",
    "distributions",
    "export",
    "fast",
    "flower_apps",
    "fork",
    "get_config",
    "load",
    "losses",
    "methods",
    "metrics",
    "partition",
    "report",
    "run",
    "sweep",
    "testing",
]

_HOMES = {
    "Arrays": "data.own.arrays",
    "Attack": "runner.audit",
    "audit": "runner.audit",
    "C2PromptError": "base.errors",
    "Model": "inference.model",
    "Recording": "runner.recording",
    "Replay": "runner.recording",
    "Result": "runner.results",
    "RoundLog": "runner.engine",
    "RunState": "federation.state",
    "Simulation": "runner.simulation",
    "flower_apps": "deployment",
    "fork": "runner.run",
    "base_config": "config",
    "check": "testing.machine_check",
    "fast": "config",
    "get_config": "config",
    "export": "runner.stored_model",
    "load": "runner.stored_model",
    "report": "study.reports",
    "sweep": "study.sweeps",
    "Cell": "study.sweeps",
    "Report": "study.reports",
    "run": "runner.run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
