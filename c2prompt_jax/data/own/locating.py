"""Finds the image that a row of a table names, although the row may leave out its folder or its extension."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.decoding import is_image
from c2prompt_jax.data.files import Files
from c2prompt_jax.data.own.listing import Listing
from c2prompt_jax.data.splits import split_named

_SAMPLED = 20


@dataclass(frozen=True)
class Surroundings:
    """Where a table's images may be."""

    files: Callable[[], Files]  # Lists all files. This may be slow, so it is called only if paths need a search.
    start: str  # The folder, within `files`, from which relative paths start.
    on_disk: Path | None  # The same folder, unless it is in an archive.


def with_images(listing: Listing, around: Surroundings) -> Listing:
    folder, wanted = around.on_disk, [row for row, label in enumerate(listing.labels) if label]
    sample = wanted[:: max(1, len(wanted) // _SAMPLED)]
    if folder and 2 * sum(os.path.isfile(as_written(listing.names[row], folder)) for row in sample) >= len(sample):  # noqa: PTH113
        names = [posixpath.normpath(posixpath.join(around.start, name)) for name in listing.names]
        return replace(listing, names=names, images=[partial(_read, name, folder) for name in listing.names])
    search = _Search(around.files(), around.start, listing.layout)
    found = {row: search(listing.names[row], listing.splits[row]) for row in wanted}
    if wanted and not any(found.values()):
        raise C2PromptError(
            f"None of the images of {listing.layout} was found, such as {listing.names[wanted[0]]}. Give their folder "
            "as data.image_folder, or name the column that has their paths in data.columns."
        )
    names = [found.get(row) or name for row, name in enumerate(listing.names)]
    images = [search.files[name] if found.get(row) else partial(_read, name, folder) for row, name in enumerate(names)]
    return replace(listing, names=names, images=images)


def as_written(name: str, folder: Path) -> Path:
    """The file that a row names, allowing for backslashes and for accents, which macOS stores decomposed."""
    spellings = [name, name.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
    paths = (folder / os.path.expanduser(spelling) for spelling in spellings)  # noqa: PTH111  Path's raises for ~nobody.
    return next(filter(os.path.exists, paths), folder / name)


def _read(name: str, folder: Path | None) -> bytes:
    if folder is None:
        raise FileNotFoundError(name)
    return as_written(name, folder).read_bytes()


class _Search:
    """Finds a row's image among the files whose paths end with the row's path."""

    def __init__(self, files: Files, start: str, source: str) -> None:
        self.files, self._start, self._source = files, start, source
        self._by_ending: dict[int, dict[str, list[str]]] = {}

    def __call__(self, name: str, split: Split) -> str | None:
        name = posixpath.normpath(name.replace("\\", "/"))
        if (exact := posixpath.normpath(posixpath.join(self._start, name))) in self.files:
            return exact
        key = _key(name).lstrip("/")
        matches = self._index(key.count("/") + 1).get(key, [])
        preferences: list[Callable[[str], bool]] = [
            lambda match: _key(match) == _key(exact),
            lambda match: match.casefold().endswith(posixpath.splitext(name)[1].casefold()),
            lambda match: match.startswith(f"{self._start}/"),
            lambda match: split in map(split_named, match.split("/")[:-1]),
        ]
        for is_preferred in preferences:
            matches = (list(filter(is_preferred, matches)) or matches) if len(matches) > 1 else matches
        if len(matches) > 1 and any(self.files[each]() != self.files[matches[0]]() for each in matches[1:]):
            raise C2PromptError(
                f"{self._source} names {name}, which may be {some(matches, 3)}. "
                "Give the right folder as data.image_folder, or write whole paths."
            )
        return matches[0] if matches else None

    def _index(self, depth: int) -> dict[str, list[str]]:
        if depth not in self._by_ending:
            index = self._by_ending[depth] = defaultdict(list)
            for name in filter(is_image, self.files):
                index["/".join(_key(name).split("/")[-depth:])].append(name)
        return self._by_ending[depth]


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.rpartition(".")[0] if is_image(name) else name).casefold()
