"""A catalogue together with the images that it describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from c2prompt_jax.catalogue import Catalogue


class Encoded(NamedTuple):
    """Image files, read one at a time by row."""

    names: Sequence[str]
    read: Callable[[int], bytes]


Images = Encoded | Sequence[np.ndarray] | np.ndarray


@dataclass(frozen=True)
class Dataset:
    catalogue: Catalogue
    images: Images
    own: bool = False  # A user's images: their pixels, not their names, decide their order and find duplicates.
