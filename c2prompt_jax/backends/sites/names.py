"""The functions that a message may name. The server and each site find them in their own copies of the same code.

They are this package's, a few of JAX and Optax, and whatever a method or a rule holds once it has been built: its
attributes, and what its file defines at module level. A name never makes a site import anyone else's module.
"""

import dataclasses
import inspect
from collections import deque
from collections.abc import Iterable, Mapping
from functools import cache, cached_property, partial, reduce
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp
import optax

from c2prompt_jax.aggregation.interface import ClientMemory, Rule
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import OwnOptimizer
from c2prompt_jax.config.fingerprints import is_users_file
from c2prompt_jax.methods.interface import Method
from c2prompt_jax.scenarios.timeline import Timeline

_PACKAGE = "c2prompt_jax."
_WITH_FUNCTIONS = tuple(_PACKAGE + room for room in ("methods.", "equations.", "aggregation.", "federation."))
_NAMED_WHOLE = Backbone, Timeline, OwnOptimizer, optax.GradientTransformation, ClientMemory


class Names:
    def __init__(self, method: Method, rule: Rule, timeline: Timeline) -> None:
        self._packages = {base.__module__.partition(".")[0] for base in type(method).__mro__}
        self._packages -= {"c2prompt_jax", "abc", "builtins"}
        self._values = _of_libraries() | self._reachable({"timeline": timeline, "rule": rule, "method": method})
        self._names = {id(value): name for name, value in self._values.items()}

    def name_of(self, value: Any) -> str | None:
        if _is_ours(value) and _find_ours(name := f"{value.__module__}:{value.__qualname__}") is value:
            return name
        return self._names.get(id(value))

    def find(self, name: str) -> Any:
        if (value := self._values[name] if name in self._values else _find_ours(name)) is None:
            raise C2PromptError(f"the server names {name!r}, which this site's code does not have")
        return value

    def _reachable(self, roots: Mapping[str, Any]) -> dict[str, Any]:
        """By the shortest path from a root."""
        found, visited, waiting = {}, {}, deque(roots.items())
        while waiting:
            path, value = waiting.popleft()
            if id(value) not in visited:
                visited[id(value)] = value
                if self._takes_a_name(value):
                    found[path] = value
                waiting.extend((f"{path}.{key}", member) for key, member in self._members(value))
        return found

    def _takes_a_name(self, value: Any) -> bool:
        if isinstance(value, FunctionType | BuiltinFunctionType | type):
            return self._is_users(value) or "<locals>" in value.__qualname__
        return isinstance(value, (Rule, *_NAMED_WHOLE)) or (
            callable(value) and not isinstance(value, partial | MethodType)
        )

    def _members(self, value: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(value, _NAMED_WHOLE):
            return ()
        if isinstance(value, dict):
            return ((key, member) for key, member in value.items() if isinstance(key, str | int))
        if isinstance(value, list | tuple):
            return enumerate(value)
        if isinstance(value, partial):
            return enumerate([value.func, value.args, value.keywords])
        if isinstance(value, MethodType | staticmethod | classmethod):
            return [("function", value.__func__)]
        if isinstance(value, FunctionType):
            return _public(value.__globals__) if self._is_users(value) else ()
        if inspect.ismodule(value):
            return _public(vars(value)) if self._is_users(value) else ()
        if isinstance(value, type):
            return [*_public(vars(value)), *enumerate(value.__bases__)] if self._is_users(value) else ()
        if isinstance(value, Method) or dataclasses.is_dataclass(value):
            # A cached property may have been asked for on the server, and not at a site.
            lazy = {name for name, _ in inspect.getmembers(type(value), lambda each: isinstance(each, cached_property))}
            attributes = _public(getattr(value, "__dict__", {}))
            return [("class", type(value)), *((name, member) for name, member in attributes if name not in lazy)]
        return ()

    def _is_users(self, value: Any) -> bool:
        """Of a function, a class or a module."""
        module = value.__name__ if inspect.ismodule(value) else str(value.__module__)
        if module.partition(".")[0] in self._packages or module.startswith(("<run_path>", "__main__")):
            return True
        if isinstance(value, type) and issubclass(value, Method):  # One made by `type()` has abc as its module.
            return not module.startswith(_PACKAGE)
        try:
            return is_users_file(inspect.getfile(value))
        except (TypeError, OSError):  # It is built in, or its module was a user's and has been forgotten.
            return isinstance(value, type) and any(map(self._is_users, _functions_of(value)))


def _functions_of(kind: type) -> list[FunctionType]:
    return [member for member in vars(kind).values() if isinstance(member, FunctionType)]


def _public(members: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, member) for name, member in members.items() if not name.startswith("__")]


def _is_ours(value: Any) -> bool:
    """Any class of plain data, and the functions of the rooms that compute on arrays."""
    module = str(getattr(value, "__module__", ""))
    if isinstance(value, type):
        return module.startswith(_PACKAGE) and (dataclasses.is_dataclass(value) or issubclass(value, tuple))
    return module.startswith(_WITH_FUNCTIONS) and isinstance(getattr(value, "__wrapped__", value), FunctionType)


def _find_ours(name: str) -> Any:
    module, _, path = name.partition(":")
    if not module.startswith(_PACKAGE) or "__" in name:
        return None
    try:
        value = reduce(getattr, path.split("."), import_module(module))
    except (ImportError, AttributeError):
        return None
    return value if _is_ours(value) else None


@cache
def _of_libraries() -> dict[str, Any]:
    kinds: dict[Any, Any] = {
        jnp: lambda value: isinstance(value, jnp.ufunc),
        jax.nn: callable,
        optax: inspect.isfunction,
    }
    return {
        f"{module.__name__}.{name}": value
        for module, is_wanted in kinds.items()
        for name, value in vars(module).items()
        if is_wanted(value) and not name.startswith("_")
    }
