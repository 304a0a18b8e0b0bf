"""A folder of cached records, each found by a SHA-256 key and checked whenever it is read.

Records lie in packs: files that appear whole and never change. So a kill costs one pack, jobs need no locks, and a
mounted drive sees a few large files. A pack is a NumPy index followed by the records' bytes, and is named by the
checksum of that index.
"""

import hashlib
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from c2prompt_jax.base.messages import note
from c2prompt_jax.base.storage import atomically, stale_partial_files

_PACK_BYTES, _PACK_SECONDS = 32 * 2**20, 60
_ABANDONED_SECONDS = 3600
_INDEX = [("key", "V32"), ("offset", "<u8"), ("size", "<u8"), ("crc", "<u4")]


class _Pack(NamedTuple):
    file: Path
    entries: np.ndarray
    start: int  # Of the records in the file.


class Packs:
    """`details` are further columns of the index, which can be looked up without reading a record."""

    def __init__(self, folder: Path, details: Sequence[tuple[str, str]] = ()) -> None:
        self.folder, self._columns = folder, np.dtype([*_INDEX, *details])
        self._places: dict[bytes, tuple[_Pack, int]] = {}
        self._pending: dict[bytes, tuple[bytes, tuple[Any, ...]]] = {}
        self._pending_bytes, self._flushed_at = 0, time.monotonic()
        for file in sorted(folder.glob("*.pack")):
            if pack := _open(file):
                self._register(pack)
            else:
                _discard(file)
        for file in stale_partial_files(folder, _ABANDONED_SECONDS):
            _discard(file)

    def __contains__(self, key: bytes) -> bool:
        return key in self._places or key in self._pending

    def details(self, key: bytes) -> tuple[Any, ...]:
        if key in self._pending:
            return self._pending[key][1]
        pack, position = self._places[key]
        return tuple(pack.entries[position].item()[len(_INDEX) :])

    def size(self, keys: Iterable[bytes]) -> int:
        """The bytes of those records that are stored."""
        return sum(int(pack.entries["size"][position]) for pack, position in filter(None, map(self._places.get, keys)))

    def add(self, key: bytes, content: bytes, *details: Any) -> None:
        if key in self:
            return
        self._pending[key] = content, details
        self._pending_bytes += len(content)
        if self._pending_bytes >= _PACK_BYTES or time.monotonic() - self._flushed_at > _PACK_SECONDS:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, {}, 0
        if pending:
            rows = [(key, 0, len(content), zlib.crc32(content), *more) for key, (content, more) in pending.items()]
            entries = np.array(rows, self._columns)
            entries["offset"] = entries["size"].cumsum() - entries["size"]
            file = self.folder / _name(entries)
            with atomically(file) as partial, partial.open("wb") as stream:
                np.save(stream, entries)
                start = stream.tell()
                stream.writelines(content for content, _ in pending.values())
            self._register(_Pack(file, entries, start))
        self._flushed_at = time.monotonic()

    def read(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """The records that are here and sound. A damaged pack is deleted, so that its records are made again."""
        found: dict[bytes, bytes] = {}
        wanted: defaultdict[Path, set[int]] = defaultdict(set)
        packs = {}
        for key in keys:
            if key in self._pending:
                found[key] = self._pending[key][0]
            elif key in self._places:
                pack, position = self._places[key]
                packs[pack.file] = pack
                wanted[pack.file].add(position)
        for file, pack in packs.items():
            try:
                found |= _read_records(pack, sorted(wanted[file]))
            except (OSError, ValueError):
                note(f"Part of the cache in {self.folder} was damaged or deleted, so it is made again.")
                self._forget(pack)
        return found

    def _register(self, pack: _Pack) -> None:
        self._places.update(zip(pack.entries["key"].tolist(), zip(repeat(pack), range(len(pack.entries))), strict=True))

    def _forget(self, pack: _Pack) -> None:
        _discard(pack.file)
        for key in pack.entries["key"].tolist():
            if key in self._places and self._places[key][0] is pack:
                del self._places[key]


def count_records(folder: Path) -> int:
    return len({key for pack in map(_open, folder.glob("*.pack")) if pack for key in pack.entries["key"].tolist()})


def _name(entries: np.ndarray) -> str:
    return f"{hashlib.sha256(entries.tobytes()).hexdigest()[:32]}.pack"


def _open(file: Path) -> _Pack | None:
    try:
        with file.open("rb") as stream:
            pack = _Pack(file, np.lib.format.read_array(stream), stream.tell())
        is_whole = file.stat().st_size == pack.start + pack.entries["size"].sum()
    except Exception:  # A damaged header shows as whatever NumPy's parser raises.
        return None
    return pack if is_whole and file.name == _name(pack.entries) else None


def _read_records(pack: _Pack, positions: list[int]) -> dict[bytes, bytes]:
    records = {}
    with pack.file.open("rb") as stream:
        for key, offset, size, crc, *_ in pack.entries[positions].tolist():
            stream.seek(pack.start + offset)
            records[key] = stream.read(size)
            if zlib.crc32(records[key]) != crc:
                raise ValueError("A record does not match its checksum.")
    return records


def _discard(file: Path) -> None:
    with suppress(OSError):  # A cache that is shared may be read-only.
        file.unlink()
