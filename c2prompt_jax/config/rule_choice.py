"""A config's `aggregator` section: a rule, built in or the user's, with its keyword arguments as fields."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from c2prompt_jax.aggregation.built_in import BY_NAME
from c2prompt_jax.aggregation.combinators import with_heads
from c2prompt_jax.aggregation.interface import Aggregator, as_rule, name_of
from c2prompt_jax.base.errors import C2PromptError, first_line, unknown
from c2prompt_jax.base.schema import parse_value

_SCALARS = (bool, int, float, str)
_WITH_HEADS = "with_heads"


@dataclass(frozen=True)
class RuleChoice:
    """`source` is None for the method's own rule, a rule, or a function without required arguments that makes one."""

    source: Any = None
    settings: dict[str, Any] = field(default_factory=dict)
    is_argument: bool = False  # Then it is a rule whatever its signature, and no part of the config.

    @classmethod
    def parse(cls, section: Mapping[str, Any]) -> "RuleChoice":
        source = _find(section.get("rule"))
        fields = fields_of(source)
        for name in section.keys() - {"rule", *fields}:
            raise unknown("config field", f"aggregator.{name}", [f"aggregator.{known}" for known in ("rule", *fields)])
        settings = {
            name: parse_value(hint, section.get(name, default), f"aggregator.{name}")
            for name, (hint, default) in fields.items()
        }
        choice = cls(source, settings)
        choice.build()
        return choice

    def build(self) -> Aggregator | None:
        if self.source is None:
            return None
        settings = {name: value for name, value in self.settings.items() if name != _WITH_HEADS}
        if not self.is_argument and _is_factory(self.source):
            try:
                made = self.source(**settings)
            except C2PromptError:
                raise
            except Exception as error:
                raise C2PromptError(
                    f"aggregator.rule, {name_of(self.source)}, raised {type(error).__name__}: {first_line(error)}"
                ) from error
        else:
            made = partial(self.source, **settings) if settings else self.source
        as_rule(made)
        return with_heads(made) if self.settings.get(_WITH_HEADS) else made

    def to_dict(self) -> dict[str, Any]:
        return {"rule": None if self.source is None or self.is_argument else name_of(self.source), **self.settings}


def fields_of(rule: Any) -> dict[str, tuple[Any, Any]]:
    """The type and default of each argument that a flag can set."""
    source = _find(rule)
    fields: dict[str, tuple[Any, Any]] = {} if source is None else {_WITH_HEADS: (bool, False)}
    if not inspect.isroutine(source) and not isinstance(source, type):
        return fields
    ours = source in BY_NAME.values()
    for name, parameter in inspect.signature(source).parameters.items():
        if parameter.default is not parameter.empty and (hint := parameter.annotation if ours else _hint(parameter)):
            fields[name] = hint, parameter.default
    return fields


def same_rule(given: Any, current: Any) -> bool:
    """Whether `given` is the config's rule, or a flag's name for it."""
    return given is current or (
        isinstance(given, str) and given == (current if isinstance(current, str) else name_of(current))
    )


def _hint(parameter: inspect.Parameter) -> Any:
    """A user's annotation if it is a plain one, or else the type of the default."""
    default = parameter.default
    for kind in _SCALARS:
        if parameter.annotation in (kind | None, f"{kind.__name__} | None"):
            return kind | None
        if parameter.annotation in (kind, kind.__name__) and default is not None:
            return kind
    if type(default) is tuple and len(kinds := {type(item) for item in default}) == 1 and kinds <= set(_SCALARS):
        return tuple[kinds.pop(), ...]  # type: ignore[misc]
    return type(default) if type(default) in _SCALARS else None


def _find(rule: Any) -> Any:
    if not isinstance(rule, str):
        return rule
    name = rule.strip().lower().replace("-", "_")
    if name not in (*BY_NAME, "none", ""):
        raise unknown("aggregator.rule", rule, [*BY_NAME, "none"])
    return BY_NAME.get(name)


def _is_factory(source: Any) -> bool:
    return isinstance(source, type) or (
        inspect.isroutine(source)
        and all(each.default is not each.empty for each in inspect.signature(source).parameters.values())
    )
