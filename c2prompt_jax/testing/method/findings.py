"""How the checks compare arrays, and how they point to the user's code."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.config.fingerprints import is_users_file

TOLERANCE = 1e-3  # Of an array's largest magnitude.

_ADVICE = "Advice: "  # Sets our notes on an exception apart from those of JAX.


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Has `reporting` add `advice` to whatever is raised."""
    try:
        yield
    except Exception as error:
        error.add_note(_ADVICE + advice)
        raise


@contextmanager
def reporting(title: str) -> Iterator[None]:
    """Turns whatever is raised into a `C2PromptError` that starts with `title` and gives the user's line."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
        lines = [f"{title}:"]
        lines.append(str(error) if isinstance(error, C2PromptError) else f"{type(error).__name__}: {first_line(error)}")
        if frames:
            lines.append(f"It was raised from line {frames[-1].lineno} of {frames[-1].filename}.")
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            lines.append("This code is traced: use jax.numpy, and jnp.where in the place of `if` or a boolean index.")
        lines += [note.removeprefix(_ADVICE) for note in getattr(error, "__notes__", ()) if note.startswith(_ADVICE)]
        raise C2PromptError("\n".join(lines)) from error


def located(function: Any) -> str:
    """A function's name and, if it is the user's, where it is defined."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    code = getattr(function, "__code__", None)
    if code is None or not is_users_file(code.co_filename):
        return name
    return f"{name} (line {code.co_firstlineno} of {code.co_filename})"


def by_path(tree: PyTree, root: str = "") -> dict[str, Any]:
    """The leaves, under names such as `state.heads.bias`."""
    return {
        f"{root}.{jax.tree_util.keystr(path, simple=True, separator='.')}".strip("."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def largest(values: Any) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(np.asarray(values, float))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def differs(found: Any, wanted: Any, rounding: float = 1e-5, tolerance: float = TOLERANCE) -> bool:
    found, wanted = np.asarray(found, float), np.asarray(wanted, float)
    allowed = tolerance * largest(wanted) + rounding
    return found.shape != wanted.shape or not np.allclose(found, wanted, rtol=0, atol=allowed, equal_nan=True)


def first_difference(found: PyTree, wanted: PyTree, **limits: float) -> str | None:
    """The path of the first leaf that differs."""
    expected = by_path(wanted)
    return next((path for path, leaf in by_path(found).items() if differs(leaf, expected[path], **limits)), None)


def first_inequality(found: PyTree, wanted: PyTree) -> str | None:
    """Like `first_difference`, for the results of one program on the same inputs."""
    return first_difference(found, wanted, rounding=0, tolerance=1e-6)
