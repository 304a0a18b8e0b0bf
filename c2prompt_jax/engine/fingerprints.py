"""Tells whether a user's function is still the one that a work directory was started with."""

import dataclasses
import hashlib
import inspect
import json
import sysconfig
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np


def describe_rule(rule: Callable[..., Any] | None) -> dict[str, str] | None:
    """Its name, and a checksum of its source, its settings, and the user's own functions and constants that it uses."""
    if rule is None:
        return None
    named = rule.func if isinstance(rule, partial) else rule
    checksum = hashlib.sha256(json.dumps(_describe(rule, ())).encode()).hexdigest()
    return {"name": getattr(named, "__name__", type(named).__name__), "fingerprint": checksum}


def _describe(value: Any, above: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        return repr(value)
    if id(value) in above:
        return "cycle"
    describe = partial(_describe, above=(*above, id(value)))
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer):
        return [np.shape(value), hashlib.sha256(np.asarray(value).tobytes()).hexdigest()]
    if isinstance(value, Mapping) or (hasattr(value, "to_dict") and not isinstance(value, type)):
        return sorted([repr(key), describe(item)] for key, item in dict(value).items())
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(describe(item)) for item in value)
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        return describe([value.__func__, value.__self__])
    if isinstance(value, FunctionType):
        return _describe_function(value, describe)
    if inspect.ismodule(value):
        return value.__name__
    if hasattr(value, "__wrapped__"):
        return describe(value.__wrapped__)
    kind = value if isinstance(value, type) else type(value)
    functions = {name: item for name, item in inspect.getmembers(kind, inspect.isfunction) if _is_users(item)}
    has_settings = value is not kind and (functions or dataclasses.is_dataclass(value) or "Namespace" in kind.__name__)
    return [
        kind.__qualname__,
        describe(functions),
        describe(getattr(value, "__dict__", None)) if has_settings else None,
    ]


def _describe_function(function: FunctionType, describe: Callable[[Any], Any]) -> Any:
    captured = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            captured.append(cell.cell_contents)
    if not _is_users(function):
        return [function.__qualname__, describe(captured)]
    used = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
    for module in [item for item in used.values() if inspect.ismodule(item)]:
        if not _is_installed(getattr(module, "__file__", None)):
            used |= {
                f"{module.__name__}.{name}": vars(module)[name]
                for name in _names(function.__code__)
                if name in vars(module)
            }
    return [_source(function), describe([function.__defaults__, function.__kwdefaults__, captured, used])]


def _source(function: FunctionType) -> Any:
    """A lambda's line may hold other things, and a prompt keeps no source, so those are told by their compiled form."""
    if function.__name__ != "<lambda>":
        with suppress(OSError):
            return textwrap.dedent(inspect.getsource(function.__code__))
    return [
        [
            code.co_code.hex(),
            code.co_names,
            [repr(c) for c in code.co_consts if not isinstance(c, CodeType | frozenset)],
        ]
        for code in _codes(function.__code__)
    ]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _names(code: CodeType) -> list[str]:
    return sorted({name for inner in _codes(code) for name in inner.co_names})


def _is_users(function: FunctionType) -> bool:
    """Libraries, this one included, may be upgraded without making a new experiment."""
    generated = function.__code__.co_filename == "<string>" and function.__name__.startswith("__")
    ours = str(function.__module__).startswith("c2prompt_jax.")
    return not (generated or ours or _is_installed(function.__code__.co_filename))


def _is_installed(file: str | None) -> bool:
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return file is None or file.startswith((*libraries, "<frozen")) or "c2prompt_jax/__init__" in file
