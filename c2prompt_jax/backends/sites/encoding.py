"""A request as JSON and arrays. A function or a class crosses by its name, so reading a message never loads code."""

import dataclasses
from functools import partial
from types import MethodType
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial, PyTreeDef

from c2prompt_jax.backends.sites.link import Payload
from c2prompt_jax.backends.sites.names import Names
from c2prompt_jax.base.errors import C2PromptError

_SEQUENCES = {"list": list, "tuple": tuple}
_PARTIALS = {"Partial": Partial, "partial": partial}


def encode(value: Any, names: Names) -> Payload:
    encoder = _Encoder(names)
    return Payload({"value": encoder.describe(value)}, encoder.arrays)


def decode(payload: Payload, names: Names) -> Any:
    def build(described: Any) -> Any:
        if not isinstance(described, list):
            return described
        match described:
            case ["array", index]:
                return payload.arrays[index]
            case ["name", name]:
                return names.find(name)
            case ["dict", *pairs]:
                return {build(key): build(value) for key, value in pairs}
            case ["object", kind, fields]:
                return build(kind)(**build(fields))
            case ["method", function, instance]:
                return MethodType(build(function), build(instance))
            case ["structure", example]:
                return jax.tree.structure(build(example))
            case ["key", kind, data]:
                return jax.random.wrap_key_data(build(data), impl=kind)
            case [kind, function, arguments, keywords] if kind in _PARTIALS:
                return _PARTIALS[kind](build(function), *build(arguments), **build(keywords))
        return _SEQUENCES[described[0]](map(build, described[1:]))

    return build(payload.text["value"])


def in_32_bits(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def address_of(array: np.ndarray) -> tuple[Any, ...]:
    """The same for two views of the same values. Keep the array too, or another may take its place."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


class _Encoder:
    def __init__(self, names: Names) -> None:
        self._names, self.arrays = names, list[np.ndarray]()
        self._indices: dict[tuple[Any, ...], tuple[int, np.ndarray]] = {}

    def describe(self, value: Any) -> Any:
        describe = self.describe
        if value is None or type(value) in (bool, int, float, str):
            return value
        if name := self._names.name_of(value):
            return ["name", name]
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return ["key", str(jax.random.key_impl(value)), describe(jax.random.key_data(value))]
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return ["array", self._index_of(np.asarray(value))]
        if type(value) in _SEQUENCES.values():
            return [type(value).__name__, *map(describe, value)]
        if type(value) is dict:
            return ["dict", *([describe(key), describe(item)] for key, item in value.items())]
        if type(value) in _PARTIALS.values():
            function = getattr(value.func, "fun", value.func)  # JAX wraps a partial inside a Partial.
            return [type(value).__name__, *map(describe, (function, value.args, value.keywords))]
        if isinstance(value, MethodType):
            return ["method", describe(value.__func__), describe(value.__self__)]
        if isinstance(value, PyTreeDef):
            return ["structure", describe(value.unflatten([0] * value.num_leaves))]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
            return ["object", describe(type(value)), describe(fields)]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return ["object", describe(type(value)), describe(value._asdict())]
        raise _unsendable(value)

    def _index_of(self, array: np.ndarray) -> int:
        """An array that a request holds twice is sent once."""
        if array.dtype.kind not in "biuf":
            raise C2PromptError(f"An array of {array.dtype} cannot be sent to a real site. Give it as float32.")
        if (place := address_of(array)) not in self._indices:
            self._indices[place] = len(self.arrays), array
            self.arrays.append(in_32_bits(array))
        return self._indices[place][0]


def _unsendable(value: Any) -> C2PromptError:
    if not callable(value):
        return C2PromptError(
            f"A {type(value).__name__} cannot be sent to a real site. A request may hold arrays, numbers, text, and "
            "dicts, tuples, named tuples and dataclasses of those."
        )
    code = getattr(value, "__code__", None)
    where = f" (line {code.co_firstlineno} of {code.co_filename})" if code else ""
    return C2PromptError(
        f"{getattr(value, '__qualname__', type(value).__name__)}{where} cannot be named to a real site. Define it at "
        "module level, or make it once in the method's __init__, and give it any values with jax.tree_util.Partial."
    )
