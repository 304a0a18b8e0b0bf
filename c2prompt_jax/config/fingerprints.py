"""Tells whether a user's code is still the code that a work directory was started with.

Stored fingerprints also describe whatever the user's code takes from this package. So that moving or extending our
code changes none of them, `released_names.json` fixes those descriptions, and nothing else of ours counts.
"""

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
from importlib import resources
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax import methods
from c2prompt_jax.aggregation.interface import Rule, name_of
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.config.rule_choice import RuleChoice
from c2prompt_jax.methods.registry import is_users

_PLAIN = (bool, int, float, complex, str, bytes, range, slice, Enum, PurePath, np.dtype)
# Stored fingerprints were taken without these.
_LATER_RULE_FIELDS = ("needs_one_model", "memories", "compares_uploads")
_RELEASED = json.loads(resources.files(__package__).joinpath("released_names.json").read_text())


@dataclasses.dataclass(frozen=True)
class _Described:
    description: Any


def describe_choice(choice: RuleChoice) -> dict[str, str] | None:
    described = describe_rule(choice.build())
    return described and described | {"name": name_of(choice.source)}


def describe_method(name: str) -> dict[str, str] | None:
    """Of a user's method. Ours may be upgraded without making a new experiment."""
    return describe_rule(methods.find(name)) if is_users(name) else None


def require_same_owner(manifest: Mapping[str, Any]) -> None:
    """A user's method may have the name of a built-in, and a stored run must not be opened with the other one."""
    name, was_users = manifest["config"]["method"]["name"], manifest.get("method") is not None
    if was_users and name in methods.NAMES and not is_users(name):
        raise C2PromptError(f"This run is of your own method {name}, not the built-in. It must be imported first.")
    if is_users(name) and not was_users:
        raise C2PromptError(f"This run is of the built-in method {name}. Open it without importing your own {name}.")


def describe_rule(rule: Any) -> dict[str, str] | None:
    """Its name, and a checksum of its source, its settings, and the user's own functions and constants that it uses."""
    if rule is None:
        return None
    return {"name": name_of(rule), "fingerprint": fingerprint_of(rule)}


def fingerprint_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(_describe(value, ())).encode()).hexdigest()


def _describe(value: Any, above: tuple[Any, ...]) -> Any:
    if isinstance(value, _Described):
        return value.description
    if value is None or isinstance(value, _PLAIN):
        return repr(value)
    if any(value is outer for outer in above):
        return "cycle"
    describe = partial(_describe, above=(*above, value))
    if isinstance(value, Rule):
        used = {name: item for name, item in vars(value).items() if item or name not in _LATER_RULE_FIELDS}
        return describe(value._recipe or used)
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
        return _describe_function(value, describe, above)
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
    members |= {
        name: item
        for name, item in inspect.getmembers(kind)
        if name[0] != "_" and isinstance(item, _PLAIN) and not _is_ours_since_release(kind, name)
    }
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


def _describe_function(function: FunctionType, describe: Callable[[Any], Any], above: tuple[Any, ...]) -> Any:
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
                for name, member in _members(module, above).items()
                if name in _names(function.__code__)
            }
    return [_source(function), describe([function.__defaults__, function.__kwdefaults__, captured, used])]


def _is_ours_since_release(kind: type, attribute: str) -> bool:
    owner = next((base for base in kind.__mro__ if attribute in vars(base)), kind)
    return owner.__module__.startswith("c2prompt_jax.") and attribute not in _RELEASED["class_attributes"]


def _members(module: ModuleType, above: tuple[Any, ...]) -> dict[str, Any]:
    """`above` holds what is being described, the outermost first."""
    if not module.__name__.startswith("c2prompt_jax."):
        return vars(module)
    released = dict(_RELEASED["modules"].get(module.__name__, {}))
    if module is methods:  # Subclassing a built-in made its modules attributes of `methods`.
        bases = [base.__module__ for base in getattr(above[0], "__mro__", ())] if above else []
        for built_in in (name.rpartition(".")[2] for name in bases if name.startswith(methods.__name__)):
            released |= {name: f"{methods.__name__}.{name}" for name in _RELEASED["loaded_with"].get(built_in, ())}
    return {name: _Described(description) for name, description in released.items()}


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
