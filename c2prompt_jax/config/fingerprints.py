"""Tells whether a user's function is still the one that a work directory was started with."""

import dataclasses
import dis
import hashlib
import inspect
import json
import sysconfig
import textwrap
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax import methods
from c2prompt_jax.aggregation.interface import Rule, name_of
from c2prompt_jax.base import arrays
from c2prompt_jax.config.rule_choice import RuleChoice

_PLAIN = (bool, int, float, complex, str, bytes, range, slice, Enum, PurePath, np.dtype)


def describe_choice(choice: RuleChoice) -> dict[str, str] | None:
    described = describe_rule(choice.build())
    return described and described | {"name": name_of(choice.source)}


def describe_method(name: str) -> dict[str, str] | None:
    """Of a user's method. Ours may be upgraded without making a new experiment."""
    return None if name in methods.NAMES else describe_rule(methods.find(name))


def describe_rule(rule: Any) -> dict[str, str] | None:
    """Its name, and a checksum of its source, its settings, and the user's own functions and constants that it uses."""
    if rule is None:
        return None
    checksum = hashlib.sha256(json.dumps(_describe(rule, ())).encode()).hexdigest()
    return {"name": name_of(rule), "fingerprint": checksum}


def _describe(value: Any, above: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, _PLAIN):
        return repr(value)
    if id(value) in above:
        return "cycle"
    describe = partial(_describe, above=(*above, id(value)))
    if isinstance(value, Rule):
        return describe(value._recipe or vars(value))
    if isinstance(value, jax.core.Tracer):
        return "tracer"
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = jax.random.key_data(value) if is_key and isinstance(value, jax.Array) else value
        return [np.shape(array), hashlib.sha256(np.asarray(array).tobytes()).hexdigest()]
    if isinstance(value, Mapping | ConfigDict):
        return sorted([repr(key), describe(item)] for key, item in value.items())
    if type(value) in (list, tuple):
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
    return describe(value.__wrapped__) if hasattr(value, "__wrapped__") else _describe_object(value, describe)


def _describe_object(value: Any, describe: Callable[[Any], Any]) -> Any:
    """A class by the user's members of it, and an instance by those and its settings."""
    kind = value if isinstance(value, type) else type(value)
    members: dict[str, Any] = {
        name: item for name, item in inspect.getmembers(kind, inspect.isfunction) if _is_users(item)
    }
    if issubclass(kind, methods.Method | methods.Objective | methods.Predictor):
        members |= _attributes(kind)
    if not (members or dataclasses.is_dataclass(kind) or issubclass(kind, tuple | Namespace | SimpleNamespace)):
        return [kind.__qualname__, getattr(value, "__name__", None)]
    members |= {name: item for name, item in inspect.getmembers(kind) if name[0] != "_" and isinstance(item, _PLAIN)}
    if value is not kind:
        names = [
            *getattr(value, "__dict__", ()),
            *(slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ())),
        ]
        members |= {name: getattr(value, name, None) for name in [*names, *getattr(kind, "_fields", ())]}
    return [kind.__qualname__, describe(members)]


def _attributes(kind: type) -> dict[str, Any]:
    """Whatever else the user's classes of a method define: properties, class methods, a rule, tables."""
    own = [
        base
        for base in reversed(kind.__mro__)
        if base.__module__.split(".")[0] not in ("c2prompt_jax", "abc", "builtins")
    ]
    found = {name: item for base in own for name, item in vars(base).items() if not name.startswith(("__", "_abc"))}
    inner = {property: "fget", cached_property: "func", classmethod: "__func__", staticmethod: "__func__"}
    return {name: getattr(item, inner[type(item)]) if type(item) in inner else item for name, item in found.items()}


def _describe_function(function: FunctionType, describe: Callable[[Any], Any]) -> Any:
    captured = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            captured.append(cell.cell_contents)
    if not _is_users(function):
        return [function.__qualname__, describe(captured)]
    used = {
        name: function.__globals__[name] for name in _global_names(function.__code__) if name in function.__globals__
    }
    for module in [item for item in used.values() if inspect.ismodule(item)]:
        if not _is_installed(getattr(module, "__file__", None)):
            used |= {
                f"{module.__name__}.{name}": member
                for name, member in _members(module).items()
                if name in _names(function.__code__)
            }
    return [_source(function), describe([function.__defaults__, function.__kwdefaults__, captured, used])]


def _members(module: ModuleType) -> dict[str, Any]:
    """Stored fingerprints, from a checkout, count these names of `aggregation` and no others."""
    if module.__name__ != "c2prompt_jax.aggregation":
        return vars(module)
    ours = {name: vars(module)[name] for name in ("Uploads", "class_aware_weights", "mix")}
    return ours | {"jax": jax, "jnp": jax.numpy, "partial": partial, "einsum": arrays.einsum, "unit": arrays.unit}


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


def _global_names(code: CodeType) -> list[str]:
    """Without attributes, which may be spelled like unrelated globals."""
    instructions = [instruction for inner in _codes(code) for instruction in dis.get_instructions(inner)]
    return sorted({instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"})


def _is_users(function: FunctionType) -> bool:
    """Libraries, this one included, may be upgraded without making a new experiment."""
    generated = (
        function.__code__.co_filename == "<string>" and function.__name__ != "__call__" and "__" in function.__name__
    )
    ours = str(function.__module__).startswith("c2prompt_jax.")
    return not (generated or ours or _is_installed(function.__code__.co_filename))


def is_users_file(file: str) -> bool:
    return not (_is_installed(file) or PurePath(file).is_relative_to(PurePath(__file__).parents[1]))


def _is_installed(file: str | None) -> bool:
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return file is None or file.startswith((*libraries, "<frozen")) or "c2prompt_jax/__init__" in file
