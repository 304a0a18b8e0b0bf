"""Names as people type them: the same name in another case, spacing or Unicode form is the same name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from c2prompt_jax.base.errors import unknown


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def readable(name: str) -> str:
    """A file name that is not UTF-8 reaches Python with stand-ins that cannot be printed. They become Latin-1."""
    return re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), name) if not name.isascii() else name


def canonical(name: str) -> str:
    return tidy(name).casefold()


def natural_key(name: str) -> list[tuple[int, str]]:
    """Sorts `site 2` before `site 10`."""
    parts = re.split(r"([0-9]+)", canonical(name))
    return [(int(part), part) if index % 2 else (-1, part) for index, part in enumerate(parts)]


def enumerate_names(names: Sequence[str], case_sensitive: bool = False) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct names in natural order, each in its commonest spelling, and the index of every entry among them."""
    spellings: dict[str, str] = {}
    counts, key_of = Counter(names), tidy if case_sensitive else canonical
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings.setdefault(key_of(name), tidy(name))
    positions = {key: index for index, key in enumerate(sorted(sorted(spellings), key=natural_key))}
    index_of = {name: positions[key_of(name)] for name in counts}
    return tuple(spellings[key] for key in positions), np.array([index_of[name] for name in names], int)


def find_name(name: str, names: Sequence[str], kind: str) -> int:
    """The position of a typed name. Spaces, hyphens and underscores count as alike, unless that is ambiguous."""
    for spelling in (tidy, canonical, lambda text: re.sub(r"[ _-]", "", canonical(text))):
        found = [index for index, known in enumerate(names) if spelling(known) == spelling(name)]
        if len(found) == 1:
            return found[0]
    raise unknown(kind, name, names)


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from taking text for a formula."""
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text
