"""Random draws that depend on what they are for, and never on the order of work."""

import zlib

import numpy as np


def random_for(seed: int, purpose: str, *position: int) -> np.random.RandomState:
    """A generator for one purpose at one position, such as (round, client, epoch).

    `RandomState` is the generator whose streams NumPy promises never to change, so a run resumes under any version.
    """
    return np.random.RandomState([seed, zlib.crc32(purpose.encode()), *position])


def key_data_for(seed: int, purpose: str, *position: int) -> np.ndarray:
    """The two words of a JAX random key for one purpose at one position."""
    return random_for(seed, f"{purpose} key", *position).randint(2**32, size=2, dtype=np.uint32)
