"""Two datasets as one, for a run that continues another. The second's rows follow the first's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Union

import numpy as np

from c2prompt_jax.base.text import canonical, tidy
from c2prompt_jax.data.catalogue import Catalogue
from c2prompt_jax.data.decoding import Form
from c2prompt_jax.data.stamped import StampedStore
from c2prompt_jax.data.store import ImageStore

Store = Union[ImageStore, StampedStore, "JoinedStore"]


def join_catalogues(first: Catalogue, second: Catalogue) -> tuple[Catalogue, np.ndarray]:
    """The joint catalogue, and the joint label of each class of `second`. Classes match by name; new ones go last."""
    keeps_case = any(len(set(map(canonical, each.class_names))) < len(each.class_names) for each in (first, second))
    key_of = tidy if keeps_case else canonical
    known = set(map(key_of, first.class_names))
    names = (*first.class_names, *(name for name in second.class_names if key_of(name) not in known))
    positions = {key_of(name): label for label, name in enumerate(names)}
    relabelled = np.array([positions[key_of(name)] for name in second.class_names])
    labels = np.concatenate([first.labels, relabelled[second.labels]])
    return Catalogue(names, labels, np.concatenate([first.splits, second.splits])), relabelled


@dataclass(frozen=True)
class JoinedStore:
    """Reads from two stores."""

    first: Store
    second: Store
    first_size: int

    @property
    def names(self) -> list[str]:
        return [*self.first.names, *self.second.names]

    @property
    def cached_bytes(self) -> int:
        return self.first.cached_bytes + self.second.cached_bytes

    def prepare(self, needs: dict[Form, np.ndarray]) -> None:
        self.first.prepare({form: rows[rows < self.first_size] for form, rows in needs.items()})
        self.second.prepare({form: rows[rows >= self.first_size] - self.first_size for form, rows in needs.items()})

    def load(self, rows: np.ndarray, form: Form, shape: tuple[int, int]) -> np.ndarray:
        return self._gather(rows, lambda store, own: store.load(own, form, shape))

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return self._gather(rows, lambda store, own: store.digests(own))

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        return self._gather(rows, lambda store, own: store.shapes(own))

    def _gather(self, rows: np.ndarray, read: Callable[[Store, np.ndarray], np.ndarray]) -> np.ndarray:
        later = rows.ravel() >= self.first_size
        parts = read(self.first, rows.ravel()[~later]), read(self.second, rows.ravel()[later] - self.first_size)
        gathered = np.concatenate(parts)[np.argsort(later, kind="stable").argsort()]
        return gathered.reshape(*rows.shape, *gathered.shape[1:])
