"""The cells of a CSV, TSV or JSON Lines file."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.text import canonical
from c2prompt_jax.data.decoding import is_image
from c2prompt_jax.data.own.columns import ROLES, Table, candidates, unclear

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 1000  # The header is looked for in this many rows.


class _Record(NamedTuple):
    line: int  # The line on which the record starts.
    cells: list[str]


def read_json_lines(text: str, source: str) -> Table:
    rows = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                rows[number] = dict(json.loads(line).items())
            except (ValueError, AttributeError):
                raise C2PromptError(f"Line {number} of {source} is not a JSON object of one line.") from None
    header = dict.fromkeys(name for row in rows.values() for name in row)
    return Table(source, {name: [cell_of(row.get(name, "")) for row in rows.values()] for name in header}, list(rows))


def cell_of(value: object) -> str:
    """A typed value as the text that a CSV file would have. A list of one value is that value."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return "NA" if value is None else str(value).strip()


def read_delimited(text: str, source: str, stated: Mapping[str, str]) -> Table | None:
    """Reads a CSV or TSV table, skipping any rows above the header. None if no row names a column of paths."""
    found = []
    for delimiter in _DELIMITERS:
        for position, (_, cells) in enumerate(_first_records(text, delimiter)):
            if candidates(cells, "path", stated) and not any(map(is_image, cells)):
                found.append((not candidates(cells, "label", stated), -len(cells), position, delimiter))
    if not found:
        return None
    *_, position, delimiter = min(found, key=lambda each: each[:2] if each[0] else (False, each[2]))
    (_, header), *records = islice(_records(text, delimiter, source), position, None)
    plain = [canonical(name) for name in header]
    if repeated := [name for name in (*ROLES, *map(canonical, stated.values())) if name and plain.count(name) > 1]:
        raise C2PromptError(f"{source} has more than one {repeated[0]} column. Keep one.")
    path_column, rows = header.index(candidates(header, "path", stated)[0]), []
    for line, cells in records:
        if _swallows_rows(cells, delimiter, len(header), path_column):
            raise C2PromptError(f"Line {line} of {source} opens a quote that runs into later rows. Close or remove it.")
        if any(cells[len(header) :]):
            raise C2PromptError(
                f"Line {line} of {source} has more cells than the header. Quote text that has a separator."
            )
        if any(cells) and (canonical(cells[0]) != plain[0] or list(map(canonical, cells)) != plain):
            rows.append(_Record(line, cells + [""] * (len(header) - len(cells))))
    if not rows:
        raise C2PromptError(f"{source} has a header but no rows.")
    columns = {name: [row.cells[index] for row in rows] for index, name in enumerate(header) if name}
    return Table(source, columns, [row.line for row in rows])


def no_header(text: str, source: str) -> C2PromptError:
    """The error for a table without a usable header. It lists the first of the widest rows as the columns."""
    rows = [cells for delimiter in _DELIMITERS for _, cells in _first_records(text, delimiter)[:10]]
    return unclear(source, max(rows, key=len, default=[]), "has no header row that names the images and their labels")


def _first_records(text: str, delimiter: str) -> list[_Record]:
    records: list[_Record] = []
    with suppress(C2PromptError):  # This may not be the file's delimiter.
        for record in islice(_records(text, delimiter, ""), _HEADER_WITHIN):
            records.append(record)
    return records


def _records(text: str, delimiter: str, source: str) -> Iterator[_Record]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield _Record(line, [cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise C2PromptError(f"Cannot read line {line} of {source}: {error}. Look for a stray quote.") from error


def _swallows_rows(cells: list[str], delimiter: str, width: int, path_column: int) -> bool:
    """Whether an unclosed quote has drawn later rows into a cell. A cell may also rightly have several lines."""
    if not any("\n" in cell for cell in cells):
        return False
    first, *later = (line.split(delimiter) for line in delimiter.join(cells).split("\n"))
    if "\n" in "".join(cells[path_column : path_column + 1]):
        return True
    if not is_image("".join(first[path_column : path_column + 1]).strip()):
        return len(first) >= width and any(len(line) >= width for line in later)
    widths = [
        len(line) for line in later if line[1:] and is_image("".join(line[path_column : path_column + 1]).strip(' "'))
    ]
    return len(widths) > 1 or any(each >= width for each in widths)
