"""Finds a method by name. A stored config only ever holds the name, so opening a run executes nobody's code."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TypeVar

from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.names import METHOD_FOLDERS, METHODS
from c2prompt_jax.methods.interface import Method

NAMES = METHODS

AnyMethod = TypeVar("AnyMethod", bound=type[Method])
_USERS: dict[str, type[Method]] = {}


def find(name: str) -> type[Method]:
    """The class of a registered method or else of a built-in, so that a later built-in never displaces yours."""
    if is_users(name):
        return _USERS[name]
    if name not in NAMES:
        raise C2PromptError(
            f"{unknown('method', str(name), [*NAMES, *_USERS])} A method of your own must be imported first."
        )
    return _built_in(name)


def class_to_run(name: str, is_private: bool) -> type[Method]:
    method = find(name)
    return (is_private and method.private_form) or method


@contextmanager
def temporary_registrations() -> Iterator[None]:
    """Forgets the methods that are registered inside the block."""
    before = dict(_USERS)
    try:
        yield
    finally:
        _USERS.clear()
        _USERS.update(before)


def is_users(name: str) -> bool:
    return name in list(_USERS)  # A list, since a config may hold a value that cannot be hashed.


def _built_in(name: str) -> type[Method]:
    method: type[Method] = import_module(f"{__package__}.{METHOD_FOLDERS[name]}.{name}").build
    return method


def register(method: AnyMethod) -> AnyMethod:
    """A class decorator, after which a config can name the method by the default of its `Settings.name`."""
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise C2PromptError(f"A method is a name or a subclass of c2prompt_jax.methods.Method, but got {method!r}.")
    if inspect.isabstract(method):
        raise C2PromptError(f"{method.__name__} must define {', '.join(sorted(method.__abstractmethods__))}.")
    settings = getattr(method, "Settings", None)
    fields = dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ()
    defaults = {field.name: field.default for field in fields}
    if dataclasses.MISSING in defaults.values() or not re.fullmatch("[a-z][a-z0-9_]*", str(defaults.get("name", ""))):
        raise C2PromptError(
            f"{method.__name__}.Settings must be a dataclass whose fields all have defaults, and whose `name` is "
            "in lower-case letters, digits and underscores."
        )
    name = str(defaults["name"])
    if name in NAMES and method is _built_in(name):
        _USERS.pop(name, None)
    elif name in NAMES and issubclass(method.Settings, _built_in(name).Settings):
        raise C2PromptError(f"The name {name} is taken. Give {method.__name__}.Settings.name another default.")
    else:
        _USERS[name] = method
    return method
