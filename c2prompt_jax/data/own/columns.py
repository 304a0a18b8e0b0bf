"""Gives a table's columns their roles (path, label, ...), by usual names or `data.columns`, and builds a `Listing`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import DataSettings
from c2prompt_jax.base.text import canonical
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.own.labels import at_unlabelled_owner, missing, same_value
from c2prompt_jax.data.own.listing import Listing
from c2prompt_jax.data.splits import SPLIT_NAMES

ROLES = ("path", "label", "split", "group", "client", "phase", "domain")
# The usual column names for each role, likeliest first, without spaces and punctuation.
_USUAL_NAMES = {
    "path": (
        *("path", "filepath", "filepaths", "imagepath", "imgpath", "filename", "file", "imagefile", "imagename"),
        *("image", "img", "imageid", "id"),
    ),
    "label": ("label", "labels", "class", "classname", "category", "target", "classid", "labelid"),
    "split": ("split", "subset", "set", "dataset", "partition", "usage"),
}
_BITS = {"0": False, "1": True, "false": False, "true": True}


class Table(NamedTuple):
    source: str
    columns: dict[str, list[str]]  # By header, as it is written.
    lines: Sequence[int]  # Each row's line number, for messages.


def stated_columns(settings: DataSettings) -> dict[str, str]:
    """The column that `data.columns` names for each role. An empty name says that no column has the role."""
    stated = {}
    for position, entry in enumerate(settings.columns or ()):
        role, separator, name = re.split(r"([=:]|$)", entry, maxsplit=1)
        if not separator and position > 1:
            raise C2PromptError(f"data.columns must be as in path=id_code,label=diagnosis, but has {entry!r}.")
        role, name = (canonical(role), name.strip()) if separator else (ROLES[position], entry)
        if role not in ROLES:
            raise unknown("role in data.columns", role, ROLES)
        stated[role] = name
    return stated


def candidates(header: Sequence[str], role: str, stated: Mapping[str, str]) -> list[str]:
    """The columns that may have a role, likeliest first.

    A column that `data.columns` names for the role, or that is named as the role is, is the only candidate.
    """
    if exact := [name for name in header if name and canonical(name) == canonical(stated.get(role, role))]:
        return exact[:1]
    if role in stated:
        return []
    taken = set(map(canonical, stated.values()))
    bare = {name: re.sub(r"[\W_]", "", canonical(name)) for name in header if canonical(name) not in taken}
    return [name for usual in _USUAL_NAMES.get(role, ()) for name in bare if bare[name] == usual]


def unclear(source: str, header: Sequence[str], problem: str) -> C2PromptError:
    return C2PromptError(
        f"{source} {problem}. Its columns are {some(filter(None, header), 20)}. Name them, as in "
        "--config.data.columns=path=COLUMN,label=COLUMN. If the images lie in another folder, give that as "
        "data.image_folder."
    )


def listing_of(table: Table, settings: DataSettings, split: Split, by_domain: bool) -> Listing:
    """The table as a `Listing`, with paths but no images yet.

    `split` applies to all rows unless a column gives theirs. A test or validation file may lack labels.
    """
    stated, header = stated_columns(settings), list(table.columns)
    is_test = split in (Split.TEST, Split.VALIDATION)
    chosen = {role: found[0] for role in ROLES if (found := _columns_for(table, role, stated))}
    if not by_domain and "domain" not in stated:
        chosen.pop("domain", None)  # Splits are stratified by domain, so an unused column would change them.
    for role, name in ({"path": "path"} | stated).items():
        if role not in chosen and (name or role == "path") and not (is_test and role != "path"):
            raise unclear(table.source, header, f"has no {name or role} column")

    def column(role: str) -> list[str] | None:
        """The cells of a role's column, or None if it is absent or blank. Only groups and labels may have gaps."""
        cells = table.columns[chosen[role]] if role in chosen else []
        if not any(cells) and role != "path":
            return None
        if role not in ("group", "label") and (blank := _lines(table, cells, lambda cell: not cell)):
            raise C2PromptError(f"{table.source} has no {role} on line {some(blank)}. Fill it in, or remove the row.")
        return cells

    def refuse(role: str, cells: list[str] | None, is_wrong: Callable[[str], bool], expected: str) -> None:
        for line, cell in zip(table.lines, cells or (), strict=False):
            if is_wrong(cell):
                raise C2PromptError(f"Line {line} of {table.source} has the {role} {cell!r}. Write {expected}.")

    names, labels, splits, groups, clients, phases, domains = map(column, ROLES)
    assert names is not None
    refuse("split", splits, lambda cell: canonical(cell) not in SPLIT_NAMES, "train, test or val")
    refuse("phase", phases, lambda cell: not re.fullmatch(r"\+?[0-9]{1,9}([.,]00?)?", cell), "a whole number")
    stated_splits = [SPLIT_NAMES[canonical(cell)] for cell in splits] if splits else [split] * len(names)
    unused = [name for name in header if name and name not in chosen.values()]
    if labels:
        _refuse_blank_labels(table, labels, stated_splits, clients or domains)
    elif "label" not in chosen and "label" not in stated and (one_hot := _one_hot(table, unused, settings)):
        labels, unused = one_hot[0], [name for name in unused if name not in one_hot[1]]
    elif not is_test:
        raise unclear(table.source, header, "has no column of labels, or an empty one")
    ignored = f"Ignored the columns {some(unused)}. data.columns can give one a meaning: {', '.join(ROLES)}."
    return Listing(
        table.source,
        names,
        [],
        labels or [""] * len(names),
        stated_splits,
        groups,
        clients,
        [int(float(cell.replace(",", "."))) for cell in phases] if phases else None,
        domains,
        doubts=[ignored] if unused else [],
    )


def _columns_for(table: Table, role: str, stated: Mapping[str, str]) -> list[str]:
    found = candidates(list(table.columns), role, stated)
    if role == "split" and role not in stated:  # A name such as `set` counts only if the cells name splits.
        return [
            name
            for name in found
            if canonical(name) == role or set(map(canonical, set(table.columns[name]))) <= SPLIT_NAMES.keys()
        ]
    if role == "label" and len(found) > 1:
        columns = [table.columns[name] for name in found]
        if any(len(set(column)) < len(set(zip(*columns, strict=True))) for column in columns):
            raise unclear(table.source, list(table.columns), f"has labels that disagree, in {' and '.join(found)}")
    return found


def _lines(table: Table, cells: Sequence[str], holds: Callable[[str], bool]) -> list[int]:
    return [line for line, cell in zip(table.lines, cells, strict=True) if holds(cell)]


def _refuse_blank_labels(table: Table, labels: list[str], splits: list[Split], owners: list[str] | None) -> None:
    """Refuses a blank label, unless its client or domain has no training label, or its split of tests has none."""
    trains = [split in (Split.TRAIN, Split.UNDECIDED) for split in splits]
    excused = at_unlabelled_owner(list(map(bool, labels)), trains, owners)
    labelled = {Split.TRAIN} | {split for label, split in zip(labels, splits, strict=True) if label}
    rows = zip(table.lines, labels, splits, excused, strict=True)
    if blank := [line for line, label, split, is_excused in rows if not (label or is_excused) and split in labelled]:
        raise C2PromptError(
            f"{table.source} has no label on line {some(blank)}. Fill it in, or write NA to leave the image out."
        )


def _one_hot(table: Table, names: list[str], settings: DataSettings) -> tuple[list[str], list[str]] | None:
    """The label of each row and the classes, if there is a column of 0 and 1 for each class."""
    marked = {}
    for name in names:
        distinct = set(table.columns[name])
        bits = {cell: _BITS.get(same_value(cell).casefold()) for cell in distinct - missing(distinct, settings.missing)}
        if bits.keys() - {""} and all(bit is not None for cell, bit in bits.items() if cell):
            marked[name] = [bool(bits.get(cell)) for cell in table.columns[name]]
    if len(marked) < 2:
        return None
    by_row = [
        [name for name, bit in zip(marked, row, strict=True) if bit] for row in zip(*marked.values(), strict=True)
    ]
    for line, classes in zip(table.lines, by_row, strict=True):
        if len(classes) > 1:
            problem = f"marks {' and '.join(classes)} on line {line}, but an image has one class"
            raise unclear(table.source, list(table.columns), problem)
    if 10 * (unmarked := sum(not classes for classes in by_row)) > len(by_row):
        problem = f"has no label column, and {some(marked)} are not one-hot, since {unmarked:,} rows mark none of them"
        raise unclear(table.source, list(table.columns), problem)
    return [classes[0] if classes else "" for classes in by_row], list(marked)
