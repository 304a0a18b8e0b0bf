"""Checks plain values against a dataclass's annotations. Text from a flag is read as the field's type."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from c2prompt_jax.base.errors import C2PromptError, unknown

Section = TypeVar("Section")


class Constraint(NamedTuple):
    holds: Callable[[Any], bool]
    wording: str


Count = Annotated[int, Constraint(lambda value: value >= 1, "at least 1")]


def up_to(limit: int) -> Constraint:
    return Constraint(lambda value: 1 <= value <= limit, f"at least 1 and at most {limit:,}")


MOST_CLIENTS, MOST_PHASES, MOST_CLIENT_PHASES = 10_000, 1_000, 200_000
ClientCount = Annotated[int, up_to(MOST_CLIENTS)]
PhaseCount = Annotated[int, up_to(MOST_PHASES)]
RoundCount = Annotated[int, up_to(100_000)]
Epochs = Annotated[int, up_to(10_000)]
Steps = Annotated[int, up_to(1_000_000)]
Index = Annotated[int, Constraint(lambda value: value >= 0, "at least 0")]
Seed = Annotated[int, Constraint(lambda value: 0 <= value < 2**32, "from 0 to 4294967295")]
Positive = Annotated[float, Constraint(lambda value: value > 0, "above 0")]
NonNegative = Annotated[float, Constraint(lambda value: value >= 0, "at least 0")]
Probability = Annotated[float, Constraint(lambda value: 0 <= value <= 1, "from 0 to 1")]
Share = Annotated[float, Constraint(lambda value: 0 < value <= 1, "a fraction above 0 and at most 1")]
PartShare = Annotated[float, Constraint(lambda value: 0 <= value < 1, "a fraction from 0 to below 1")]
PrefixLength = Annotated[
    int, Constraint(lambda value: value >= 2 and value % 2 == 0, "even: half are keys, half values")
]
Blocks = Annotated[
    tuple[Index, ...],
    Constraint(lambda value: bool(value) and list(value) == sorted(set(value)), "a rising list of blocks"),
]

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WORDING = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


def parse_section(section: type[Section], values: Mapping[str, Any], prefix: str) -> Section:
    """Builds the frozen dataclass `section`. Errors name a field as `prefix.field`."""
    hints = get_type_hints(section, include_extras=True)
    names = [field.name for field in dataclasses.fields(section)]  # type: ignore[arg-type]
    for name in values:
        if name not in names:
            raise unknown("config field", f"{prefix}.{name}", [f"{prefix}.{known}" for known in names])
    return section(**{name: parse_value(hints[name], value, f"{prefix}.{name}") for name, value in values.items()})


def parse_value(hint: Any, value: Any, name: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        parsed = parse_value(arguments[0], value, name)
        if not arguments[1].holds(parsed):
            raise C2PromptError(f"{name} must be {arguments[1].wording}, but is {parsed!r}.")
        return parsed
    if origin in (Union, UnionType):
        if value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null", "")):
            return None
        return parse_value(next(option for option in arguments if option is not NoneType), value, name)
    if origin is Literal:
        choice = str(value).strip().lower()
        if choice not in arguments:
            raise unknown(name, str(value), arguments)
        return choice
    if origin is tuple:
        return _parse_tuple(arguments, value, name)
    if hint not in _WORDING:
        raise C2PromptError(f"{name} must be annotated as a bool, int, float, str, Literal, or a tuple of those.")
    try:
        return _parse_scalar(hint, value)
    except (KeyError, TypeError, ValueError):
        raise C2PromptError(f"{name} must be {_WORDING[hint]}, but is {value!r}.") from None


def _parse_tuple(arguments: tuple[Any, ...], value: Any, name: str) -> tuple[Any, ...]:
    if isinstance(value, str) and value.strip().lower() == "none":
        value = []
    elif isinstance(value, str):
        value = [item.strip(" '\"") for item in value.strip("()[] ").split(",") if item.strip()]
    elif isinstance(value, Mapping):
        value = [f"{key}={item or ''}" for key, item in value.items()]
    elif hasattr(value, "tolist"):  # A NumPy array.
        value = value.tolist()
    items = list(value) if isinstance(value, list | tuple | range) else [value]
    if arguments[-1] is not ... and len(items) != len(arguments):
        raise C2PromptError(f"{name} must have {len(arguments)} values, but has {len(items)}.")
    if arguments[0] is str:  # Classes and domains may be given as numbers.
        items = [str(item) if isinstance(item, Integral) and not isinstance(item, bool) else item for item in items]
    return tuple(parse_value(arguments[0], item, name) for item in items)


def _parse_scalar(hint: type, value: Any) -> Any:
    if hint is str:
        return os.fspath(value)
    if hint is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if isinstance(value, bool) or not isinstance(value, str | (Integral if hint is int else Real)):
        raise TypeError(value)
    number = hint(value)
    if not math.isfinite(number):
        raise ValueError(value)
    return number
