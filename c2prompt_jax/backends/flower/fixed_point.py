"""Real numbers as whole digits of 30 bits, which Flower's SecAgg+ adds exactly.

On its own it clips every value to one range and keeps 30 bits of that. No one range suits both a Gram matrix and an
update, and choosing it from the data would tell the server about the data.
"""

import numpy as np

from c2prompt_jax.base.errors import C2PromptError

LARGEST_DIGIT = 2**29
_UNITS = 2.0 ** np.array([8, -22, -52])


def to_digits(values: np.ndarray) -> np.ndarray:
    """[N] to [3, N], in float64."""
    if not (np.abs(values) <= LARGEST_DIGIT * _UNITS[0]).all():
        raise C2PromptError("its values are not finite, or too large for secure aggregation")
    digits, rest = [], np.asarray(values, float)
    for unit in _UNITS:
        digits.append(np.round(rest / unit))
        rest = rest - digits[-1] * unit
    return np.stack(digits)


def from_digits(digits: np.ndarray) -> np.ndarray:
    return np.asarray(_UNITS @ digits)


def shape_of_digits(length: int) -> tuple[int, int]:
    return len(_UNITS), length
