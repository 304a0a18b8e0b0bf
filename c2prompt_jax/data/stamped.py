"""Copies of images with a backdoor's trigger: a small chequered patch in the top left corner."""

from dataclasses import dataclass

import numpy as np

from c2prompt_jax.data.decoding import Form
from c2prompt_jax.data.store import ImageStore

_SIDE_SHARE, _SQUARES = 1 / 6, 3


def stamp(images: np.ndarray) -> np.ndarray:
    """Of uint8 images [N, H, W, 3]."""
    side = max(_SQUARES, round(_SIDE_SHARE * min(images.shape[1:3])))
    squares = np.arange(side) * _SQUARES // side
    stamped = images.copy()
    stamped[:, :side, :side] = (255 * ((squares[:, None] + squares + 1) % 2))[
        : images.shape[1], : images.shape[2], None
    ]
    return stamped


@dataclass(frozen=True)
class StampedStore:
    """Its rows from `size` on are stamped copies of the rows `originals`."""

    store: ImageStore
    size: int
    originals: np.ndarray

    @property
    def names(self) -> list[str]:
        names = self.store.names
        return [*names, *(f"{names[row]} (stamped)" for row in self.originals)]

    @property
    def cached_bytes(self) -> int:
        return self.store.cached_bytes

    def prepare(self, needs: dict[Form, np.ndarray]) -> None:
        self.store.prepare({form: self._sources(rows) for form, rows in needs.items()})

    def load(self, rows: np.ndarray, form: Form, shape: tuple[int, int]) -> np.ndarray:
        images = self.store.load(self._sources(rows), form, shape)
        images[rows >= self.size] = stamp(images[rows >= self.size])
        return images

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return np.char.add(self.store.digests(self._sources(rows)), np.where(rows >= self.size, " stamped", ""))

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        return self.store.shapes(self._sources(rows))

    def _sources(self, rows: np.ndarray) -> np.ndarray:
        sources = rows.copy()
        sources[rows >= self.size] = self.originals[rows[rows >= self.size] - self.size]
        return sources
