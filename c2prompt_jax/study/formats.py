"""Writes tables as text, Markdown, CSV and LaTeX. Users' names are escaped, so that none is read as markup."""

import csv
import io
import re
from typing import NamedTuple

from rich.cells import cell_len

from c2prompt_jax.base.text import printable, spreadsheet_text
from c2prompt_jax.study.tables import Number, Table

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "-": "{-}"},
    **{"±": r"$\pm$", "²": r"$^2$", "β": r"$\beta$", "τ": r"$\tau$", "ε": r"$\varepsilon$"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$"},
}
_ACCENTED = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝ"  # Those that pdfLaTeX has without packages.


class Section(NamedTuple):
    title: str
    tables: list[Table]
    csv_title: str = ""


def as_text(sections: list[Section]) -> str:
    lines = []
    for section in sections:
        lines += [section.title, "=" * min(cell_len(section.title), 100), ""] if section.title else []
        for table in section.tables:
            padded = [
                _padded(
                    [table.heading(name), *(printable(table.text(row, name)) for row in table.rows)],
                    table.is_numeric(name),
                )
                for name in table.columns
            ]
            header, *rows = ("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
            lines += [table.title, header, "-" * len(header), *rows, *table.notes, ""]
    return "\n".join(map(printable, lines))


def _padded(cells: list[str], right: bool) -> list[str]:
    width = max(map(cell_len, cells))
    return [" " * (width - cell_len(cell)) + cell if right else cell + " " * (width - cell_len(cell)) for cell in cells]


def as_markdown(sections: list[Section]) -> str:
    def escaped(text: str) -> str:
        text = re.sub(r"([\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", printable(text))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    def cell(table: Table, row: dict, column: str) -> str:
        text = escaped(table.text(row, column))
        return f"**{text}**" if table.is_best(row, column) else text

    lines = []
    for section in sections:
        lines += [f"## {escaped(section.title)}", ""] if section.title else []
        for table in section.tables:
            rule = ["---:" if table.is_numeric(name) else "---" for name in table.columns]
            body = [[cell(table, row, name) for name in table.columns] for row in table.rows]
            lines += [f"### {escaped(table.title)}", ""]
            header = [escaped(table.heading(name)) for name in table.columns]
            lines += [f"| {' | '.join(cells)} |" for cells in (header, rule, *body)]
            lines += ["", escaped(" ".join(table.notes)), ""]
    return "\n".join(lines)


def table_as_csv(title: str, table: Table) -> str:
    """One table as CSV, with each standard deviation in a column beside its mean."""
    records = []
    for row in table.rows:
        record: dict[str, object] = {"Benchmark": spreadsheet_text(title)} if title else {}
        for name in table.columns:
            entry = row.get(name)
            if not isinstance(entry, Number):
                record[name] = spreadsheet_text(entry or "")
                continue
            record[name] = round(entry.value, 4) if entry.decimals else round(entry.value)
            record |= {} if entry.spread is None else {f"{name} sd": round(entry.spread, 4)}
        records.append(record)
    names = [name for column in ("Benchmark", *table.columns) for name in (column, f"{column} sd")]
    buffer = io.StringIO()
    writer = csv.DictWriter(
        buffer, [name for name in names if any(name in record for record in records)], lineterminator="\n"
    )
    writer.writerow({name: spreadsheet_text(name) for name in writer.fieldnames})  # A dataset's name may head a column.
    writer.writerows(records)
    return buffer.getvalue()


def as_csv(sections: list[Section]) -> str:
    return "\n".join(table_as_csv(section.csv_title, table) for section in sections for table in section.tables)


def as_latex(sections: list[Section]) -> str:
    """A whole document, from which a `tabular` can be copied. It needs booktabs and graphicx."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\newcommand{\fit}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}",
        r"\setlength{\parindent}{0pt}",
        r"\begin{document}",
        r"\raggedright",
    ]
    for section in sections:
        lines += [rf"\section*{{{_latex(section.title)}}}"] if section.title else []
        for table in section.tables:
            alignment = "".join("r" if table.is_numeric(name) else "l" for name in table.columns)
            header, *rows = (
                " & ".join(cells) + r" \\"
                for cells in (
                    (_latex(table.heading(name)) for name in table.columns),
                    *([_latex_entry(table, row, name) for name in table.columns] for row in table.rows),
                )
            )
            lines += [rf"\subsection*{{{_latex(table.title)}}}", rf"\fit{{\begin{{tabular}}{{{alignment}}}"]
            lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}", ""]
            lines += [rf"\medskip {{\small {_latex(' '.join(table.notes))}}}", ""]
    return "\n".join([*lines, r"\end{document}", ""])


def _latex_entry(table: Table, row: dict, column: str) -> str:
    text = table.text(row, column)
    if isinstance(row.get(column), Number):
        number = "$" + text.replace("±", r"\pm").replace(",", "{,}") + "$"
        return rf"{{\boldmath{number}}}" if table.is_best(row, column) else number
    return _latex(text)


def _latex(text: str) -> str:
    """A character that pdfLaTeX may lack is written as its code point."""
    return "".join(
        _LATEX.get(each, each if " " <= each <= "~" or each in _ACCENTED else f"(U+{ord(each):04X})") for each in text
    )


FORMATS = {"text": as_text, "markdown": as_markdown, "csv": as_csv, "latex": as_latex}
