"""What the built-in rules share: checked settings, a name, and an identity that outlasts changes to their code."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Annotated, Any, Literal, ParamSpec, Union, get_origin, get_type_hints

from c2prompt_jax.aggregation.interface import Aggregator, Diagnostics, Rule, Uploads, no_state
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.schema import parse_value

Arguments = ParamSpec("Arguments")

BY_NAME: dict[str, Callable[..., Rule]] = {}  # Those that need no argument, which a config can name.
_MADE: dict[Any, Rule] = {}


def built_in(factory: Callable[Arguments, Rule]) -> Callable[Arguments, Rule]:
    signature, hints = inspect.signature(factory), get_type_hints(factory, include_extras=True)

    @wraps(factory)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Rule:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        settings = [name for name, value in call.arguments.items() if _is_setting(hints[name], value)]
        for name in settings:
            call.arguments[name] = parse_value(hints[name], call.arguments[name], f"{factory.__name__}'s {name}")
        rule = replace(factory(*call.args, **call.kwargs), name=factory.__name__)
        object.__setattr__(rule, "_recipe", [factory.__name__, dict(call.arguments)])
        # The same call gives the same rule, so that it compiles once.
        return _MADE.setdefault(repr(rule._recipe), rule) if len(settings) == len(call.arguments) else rule

    make.is_built_in_factory = True  # type: ignore[attr-defined]
    if all(parameter.default is not parameter.empty for parameter in signature.parameters.values()):
        BY_NAME[factory.__name__] = make
    return make


def _is_setting(hint: Any, value: Any) -> bool:
    plain = hint is bool or get_origin(hint) in (Annotated, Literal, Union)
    return plain and hint != Aggregator and not callable(value)


def stateless(function: Callable[[Uploads, Array], tuple[PyTree, Diagnostics]], **options: Any) -> Rule:
    """The rule of a function from uploads and a key to prompts and diagnostics."""

    def update(uploads: Uploads, state: None, key: Array) -> tuple[PyTree, None, Diagnostics]:
        prompts, diagnostics = function(uploads, key)
        return prompts, state, diagnostics

    return Rule(no_state, update, **{"reads_histograms": False, **options})
