"""Decoded images on disk, by the checksum of the file that they came from.

Images lie in packs: safetensors files that appear whole, under a unique name, and never change. So a kill costs
one pack, jobs need no locks, and a mounted drive sees a few large files.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from c2prompt_jax.storage import atomically

FORMAT = 1
_PACK_BYTES = 32 * 2**20


class Facts(NamedTuple):
    """About the full-size image."""

    digest: str
    height: int
    width: int


class Packs:
    """The cached images of one stored form."""

    def __init__(self, cache: Path, form: str) -> None:
        self.facts: dict[str, Facts] = {}
        self._folder = cache / f"images-v{FORMAT}" / form
        self._pack_of: dict[str, Path] = {}
        self._pending: dict[str, np.ndarray] = {}
        self._pending_bytes = 0
        for pack in sorted(self._folder.glob("*.safetensors")):
            try:
                with safe_open(pack, "np") as opened:
                    facts = {key: Facts(*entry) for key, entry in json.loads(opened.metadata()["facts"]).items()}
            except (OSError, SafetensorError, ValueError):
                continue  # The images of a damaged pack are decoded again.
            self.facts |= facts
            self._pack_of |= dict.fromkeys(facts, pack)

    def add(self, key: str, pixels: np.ndarray, facts: Facts) -> None:
        self.facts[key], self._pending[key] = facts, pixels
        self._pending_bytes += pixels.nbytes
        if self._pending_bytes >= _PACK_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            pack = self._folder / f"{uuid.uuid4().hex}.safetensors"
            with atomically(pack) as partial:
                partial.write_bytes(
                    save(self._pending, {"facts": json.dumps({key: self.facts[key] for key in self._pending})})
                )
            self._pack_of |= dict.fromkeys(self._pending, pack)
            self._pending, self._pending_bytes = {}, 0

    def size(self, keys: Iterable[str]) -> int:
        return sum(pack.stat().st_size for pack in {self._pack_of[key] for key in keys if key in self._pack_of})

    def read(self, keys: Sequence[str]) -> list[np.ndarray]:
        by_pack = defaultdict(set)
        for key in keys:
            by_pack[self._pack_of[key]].add(key)
        found: dict[str, np.ndarray] = {}
        for pack, wanted in by_pack.items():
            with safe_open(pack, "np") as opened:
                found |= {key: opened.get_tensor(key) for key in wanted}
        return [found[key] for key in keys]
