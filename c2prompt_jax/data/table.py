"""A user's images, listed in a CSV file with their labels, and perhaps their splits, groups, sites and phases."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from c2prompt_jax.catalogue import Catalogue, Split
from c2prompt_jax.data.dataset import Dataset, Encoded
from c2prompt_jax.data.folders import SPLIT_NAMES, classes_of, settle_splits
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.messages import note, some
from c2prompt_jax.text import canonical, enumerate_names

EXTENSIONS = (".csv", ".tsv", ".txt")
_COLUMNS = ("path", "label", "split", "group", "client", "phase")


class _Row(NamedTuple):
    line: int
    cells: dict[str, str]


def read(path: Path) -> Dataset:
    rows = _read_rows(path)

    def column(name: str) -> list[str] | None:
        """A column that is blank throughout is as good as absent. Only a group may be left out of some rows."""
        cells = [row.cells.get(name, "") for row in rows]
        blank = [row.line for row, cell in zip(rows, cells, strict=True) if not cell]
        if len(blank) == len(rows) and name not in ("path", "label"):
            return None
        if blank and name != "group":
            raise C2PromptError(f"{path} has no {name} on line {some(blank)}. Fill it in, or remove the row.")
        return cells

    def refuse(name: str, wrong: list[bool], expected: str) -> None:
        if any(wrong):
            row = rows[wrong.index(True)]
            raise C2PromptError(f"Line {row.line} of {path} has the {name} {row.cells[name]!r}. Write {expected}.")

    names, labels, splits, groups, sites, phases = (column(name) for name in _COLUMNS)
    assert names is not None and labels is not None
    refuse("split", [canonical(cell) not in SPLIT_NAMES for cell in splits or ()], "train, test or val")
    refuse("phase", [not re.fullmatch(r"\+?[0-9]{1,9}([.,]00?)?", cell) for cell in phases or ()], "a whole number")
    if phases and not sites:
        sites = ["0"] * len(rows)
    site_names, site_of = enumerate_names(sites or [])
    stated = [SPLIT_NAMES[canonical(cell)] for cell in splits] if splits else [Split.UNDECIDED] * len(rows)

    catalogue = Catalogue(
        *classes_of(labels, path),
        settle_splits(stated, path),
        groups=np.array([canonical(cell) for cell in groups]) if groups else None,
        sites=np.array(site_names)[site_of] if sites else None,
        phases=np.array([int(float(cell.replace(",", "."))) for cell in phases]) if phases else None,
    )
    return Dataset(catalogue, Encoded(names, lambda row: _locate(names[row], path.parent).read_bytes()), own=True)


def _locate(name: str, folder: Path) -> Path:
    """macOS stores accents decomposed, and spreadsheets write them composed."""
    spellings = [name, name.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
    candidates = [folder / Path(spelling).expanduser() for spelling in spellings]
    return next((candidate for candidate in candidates if candidate.exists()), candidates[0])


def _read_rows(path: Path) -> list[_Row]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise C2PromptError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            records = [(reader.line_num, [cell.strip() for cell in record]) for record in reader]
        except csv.Error as error:
            raise C2PromptError(
                f"Cannot read line {reader.line_num} of {path}: {error}. Look for a stray quote."
            ) from error
        for position, (_, cells) in enumerate(records):
            header = [canonical(cell) for cell in cells]
            if "path" in header and "label" in header:
                return _under_header(header, records[position + 1 :], path)
    raise C2PromptError(
        f"{path} has no header row with the columns path and label. Optional: {', '.join(_COLUMNS[2:])}."
    )


def _under_header(header: list[str], records: list[tuple[int, list[str]]], path: Path) -> list[_Row]:
    if repeated := [name for name in _COLUMNS if header.count(name) > 1]:
        raise C2PromptError(f"{path} has more than one {repeated[0]} column. Keep one.")
    if ignored := [name for name in header if name and name not in _COLUMNS]:
        note(f"Ignored the columns {some(ignored)}. Those with a meaning are {', '.join(_COLUMNS)}.")
    rows = []
    for line, cells in records:
        if any(cells[len(header) :]):
            raise C2PromptError(
                f"Line {line} of {path} has more cells than the header. Quote text that has a separator."
            )
        if any(cells) and [canonical(cell) for cell in cells] != header:
            rows.append(_Row(line, dict(zip(header, cells, strict=False))))
    if not rows:
        raise C2PromptError(f"{path} has a header but no rows.")
    return rows
