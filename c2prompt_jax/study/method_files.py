"""Methods in a user's Python file, named as `my_file.py:my_method`.

Only a path that the user gives is ever run. A stored run holds the method's name and never its file.
"""

import inspect
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from c2prompt_jax import methods
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.config.editing import locate_config, running
from c2prompt_jax.config.resolving import method_name
from c2prompt_jax.methods import Method


def names_a_file(method: Any) -> bool:
    """A method's name has no colon, dot or slash."""
    return isinstance(method, str | os.PathLike) and bool(re.search(r"[:./\\]", os.fspath(method)))


def split_reference(reference: str) -> tuple[str, str | None]:
    """The path and the method of `FILE[:METHOD]`. The colon of a Windows drive stays in the path."""
    match = re.fullmatch(r"(.+?)\s*:([\w -]*)", reference.strip())
    return (match[1], match[2].strip() or None) if match else (reference.strip(), None)


@dataclass(frozen=True)
class MethodFile:
    """A file that has been run, with the methods that it defines, imports or registers."""

    path: Path
    classes: list[type[Method]]

    @classmethod
    def run(cls, path: Path) -> "MethodFile":
        if not path.is_file():
            raise C2PromptError(f"The method file {path} does not exist. Give a method of your own as FILE.py:METHOD.")
        existing = _subclasses(Method)
        with running(path, "method") as defined:
            return cls.of(path, defined, existing)

    @classmethod
    def of(cls, path: Path, defined: dict[str, Any], existing: list[type[Method]]) -> "MethodFile":
        """`defined` has the file's global names, and `existing` the method classes from before it ran."""
        named = [value for value in defined.values() if isinstance(value, type) and issubclass(value, Method)]
        registered = [method for method in _subclasses(Method) if method not in existing and _is_registered(method)]
        found = dict.fromkeys(named + registered)
        return cls(path, [method for method in found if not method.__module__.startswith("c2prompt_jax.")])

    def matching(self, name: str) -> list[type[Method]]:
        """The classes that a typed name may mean. An exact spelling wins, and `Settings.name` before a class name."""
        for spelling in (str, lambda text: text.lower().replace("-", "_")):
            for name_of in (_settings_name, lambda method: method.__name__):
                if found := [method for method in self.classes if spelling(name_of(method)) == spelling(name)]:
                    return _runnable_first(found)
        return []

    def choose(self, name: str | None) -> type[Method]:
        """The method of that name or, without a name, the file's only method."""
        if not self.classes:
            raise C2PromptError(f"{self.path} defines no method. Define a subclass of c2prompt_jax.methods.Method.")
        found = self.matching(name) if name else [each for each in self.classes if not inspect.isabstract(each)]
        if len(found) == 1:
            return found[0]
        problem = f"{'several methods' if found else 'no method'}{f' named {name!r}' if name else ' that can run'}"
        choices = ", ".join(f"{_settings_name(each)} (class {each.__name__})".strip() for each in found or self.classes)
        raise C2PromptError(f"{self.path} has {problem}. Write {self.path.name}:NAME, with one of: {choices}.")


class MethodLoader:
    """Turns `FILE[:METHOD]` into the method's class, and runs each file only once."""

    def __init__(self) -> None:
        self._files: dict[Path, MethodFile] = {}

    def load(self, reference: str | os.PathLike[str]) -> type[Method]:
        typed, name = split_reference(os.fspath(reference))
        path = Path(os.path.expanduser(typed))  # noqa: PTH111  Path's raises for ~nobody.
        if path.resolve() not in self._files:
            self._files[path.resolve()] = MethodFile.run(path)
        return self._files[path.resolve()].choose(name)


def register_methods_in(reference: str) -> None:
    """Lets a stored run find its method in `FILE[:METHOD]`, which is a config file or only defines methods."""
    typed, name = split_reference(reference)
    path, existing = locate_config(typed), _subclasses(Method)
    with running(path, "config") as defined:
        file, build = MethodFile.of(path, defined, existing), defined.get("get_config")
        for method in file.classes:
            if file.matching(_settings_name(method)) == [method]:
                with suppress(C2PromptError):  # A base class need not be a method that can run.
                    methods.register(method)
        if name and (not build or len(file.matching(name)) == 1):
            name = method_name(file.choose(name))
        if build:  # It may define or choose the method's class.
            build(*([name.lower().replace("-", "_")] if name else []))
        elif not any(map(_is_registered, file.classes)):
            methods.register(file.choose(None))  # Says why no method could be registered.


def _runnable_first(namesakes: list[type[Method]]) -> list[type[Method]]:
    """A subclass inherits `Settings.name`, so several classes may share it. The registered one is then meant."""
    registered = [method for method in namesakes if _is_registered(method)]
    return registered or [method for method in namesakes if not inspect.isabstract(method)] or namesakes


def _settings_name(method: type[Method]) -> str:
    """Empty for a class that has no `Settings.name`."""
    field = getattr(getattr(method, "Settings", None), "__dataclass_fields__", {}).get("name")
    return field.default if field and isinstance(field.default, str) else ""


def _is_registered(method: type[Method]) -> bool:
    try:
        return methods.find(_settings_name(method)) is method
    except C2PromptError:
        return False


def _subclasses(base: type[Any]) -> list[type[Method]]:
    return [found for child in base.__subclasses__() for found in (child, *_subclasses(child))]
