"""Labels as tables hold them: which spellings are one class, and which mean that there is none."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from c2prompt_jax.base.messages import note, some
from c2prompt_jax.base.text import canonical, enumerate_names, readable, tidy

MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "#div/0!", "#ref!", "#value!", "#name?", "#num!")


def same_value(cell: str) -> str:
    """A cell with any whole number in plain digits, so that `3.0` equals `3`. Leading zeros are kept."""
    plain = unicodedata.normalize("NFKC", cell).strip()
    if re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-9]", plain) and float(plain).is_integer():
        return str(int(float(plain)))
    number = re.fullmatch(r"(-?[0-9]+)([.,](?!000$)0+)?", plain)  # Three zeros may be thousands.
    return number[1] if number else tidy(cell)


def missing(cells: Iterable[str], marks: Sequence[str] | None, none_is_a_name: bool = True) -> set[str]:
    """The cells that mark a missing value. `None` is a class name among words, but a missing value among numbers."""
    distinct = set(cells)
    wanted = set(MISSING if marks is None else map(canonical, marks))
    others = [cell for cell in distinct if cell and canonical(cell) not in {*wanted, "none"}]
    if marks is None and not (none_is_a_name and any(not re.fullmatch(r"[-0-9.,]+", cell) for cell in others)):
        wanted.add("none")
    return {cell for cell in distinct if canonical(cell) in wanted}


def at_unlabelled_owner(
    has_label: Sequence[bool], trains: Sequence[bool], owners: Sequence[str | None] | None
) -> np.ndarray:
    """Marks the rows of each client or domain that has training images, and a label for none of them."""
    if not owners:
        return np.zeros(len(has_label), bool)
    names, training = np.array([canonical(owner or "") for owner in owners]), np.asarray(trains)
    return np.asarray(
        np.isin(names, names[training]) & ~np.isin(names, names[training & np.asarray(has_label)]) & (names != "")
    )


def classes_of(labels: Sequence[str], case_sensitive: bool, are_cells: bool) -> tuple[tuple[str, ...], np.ndarray]:
    """Class names in natural order, and each image's class. Only cells of a table are read as numbers."""
    names, spellings = {label: tidy(readable(label)) for label in set(labels)}, defaultdict(set)
    for name in names.values() if are_cells else ():
        spellings[same_value(name)].add(name)
    if numbers := {name: value for value, alike in spellings.items() if len(alike) > 1 for name in alike}:
        respelled = sorted(f"{name} as {value}" for name, value in numbers.items() if name != value)
        note(f"Labels that are the same number count as one class: {some(respelled)}.")
        names = {label: numbers.get(name, name) for label, name in names.items()}
    class_names, classes = enumerate_names([names[label] for label in labels], case_sensitive)
    if merged := set(names.values()) - set(class_names):
        note(
            f"Class names that differ only in letter case count as one: {some(sorted(merged))}. "
            "To keep them apart, set data.case_sensitive=true."
        )
    return class_names, classes
