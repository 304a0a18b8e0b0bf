"""From work directories to a folder of tables, figures and one page that holds them all."""

import base64
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import resources
from itertools import chain, islice
from pathlib import Path

import jinja2
import matplotlib

from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.machine import plain_failures
from c2prompt_jax.base.storage import local_path
from c2prompt_jax.data.loose import find_images, read_image
from c2prompt_jax.equations.metrics import CONVENTIONS
from c2prompt_jax.runner.stored_model import PathLike, load
from c2prompt_jax.study import canvas, comparisons, formats, run_figures
from c2prompt_jax.study.canvas import Plot
from c2prompt_jax.study.formats import Section
from c2prompt_jax.study.groups import Benchmark, benchmarks_of
from c2prompt_jax.study.metric_columns import chosen_columns
from c2prompt_jax.study.overview import overview_table
from c2prompt_jax.study.runs import find_runs
from c2prompt_jax.study.settings_table import settings_table
from c2prompt_jax.study.tables import only_rows, require_row, tables_of, unfinished_table

TABLES = ("accuracy", "differences", "further", "cost", "validation", "settings", "overview", "unfinished")
_MOST_IMAGES, _MOST_ROWS_WITH_MATRICES = 12, 12
_MARKER = ".c2prompt-report"
_TABLE_FILES = rf"report\.html|tables\.(md|tex)|({'|'.join(TABLES)})(-benchmark\d+)?\.csv"
_FIGURE_FILES = (
    r"(phases|ablation|losses|traffic|time|clients|holdings|attention|swept-\w+\.\w+|(matrix|confusion|W|R|other\d+)-\d+)"
    r"(-benchmark\d+)?\.(png|pdf)"
)


@dataclass(frozen=True)
class Report:
    """Where a report was written. Printing it shows its tables.

    Attributes:
        page: The HTML file.
        figures: Each figure's PNG file, by name. A PDF lies beside it.
    """

    page: Path
    figures: dict[str, Path]
    _sections: list[Section] = field(repr=False)

    def tables(self, format: str = "text", only: Sequence[str] = TABLES) -> str:
        """As "text", "markdown", "csv" or "latex". `only` names tables as their CSV files do."""
        if format not in formats.FORMATS:
            raise unknown("format", format, formats.FORMATS)
        wanted = _listed(only)
        if strange := [name for name in wanted if name not in TABLES]:
            raise unknown("table", strange[0], TABLES)
        kept = [
            each._replace(tables=[table for table in each.tables if table.name in wanted]) for each in self._sections
        ]
        return formats.FORMATS[format](kept)

    def __str__(self) -> str:
        return self.tables()


def report(
    *paths: PathLike,
    output: PathLike | None = None,
    baseline: str | None = None,
    convention: str | None = None,
    images: Sequence[PathLike] = (),
    compare: Sequence[str] = (),
    backbone: PathLike | None = None,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    display_names: bool = True,
) -> Report:
    """Writes the tables and figures of all runs under `paths`.

    Args:
        output: By default `report` in the one folder given, or beside the first of several.
        baseline: The row that paired differences are taken from: its label, its method or one of its folders' names.
        convention: "defined" or "published". By default the second only where the paper's figures are shown.
        images: Files or folders of at most 12 images, to draw the prompts' attention over.
        compare: The rows whose attention is drawn, named as `baseline` is. By default the first two with prompts.
        backbone: As for `load`, for drawing attention.
        rows: Those to show, in this order, named as `baseline` is. A method's name stands for all its rows.
        columns: Those of the accuracy table and of the overview, such as "FAA" and "FM".
        display_names: Whether to write C²Prompt for `c2prompt`, and so on. CSV files never do.
    """
    if not paths:
        raise C2PromptError("Give the folder of a run or a sweep to report on.")
    if convention not in (None, *CONVENTIONS):
        raise unknown("convention", str(convention), CONVENTIONS)
    with plain_failures(), matplotlib.rc_context(canvas.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        runs = find_runs(paths)
        chosen, shown = chosen_columns(_listed(columns)), _listed(rows)
        shown += [baseline] if shown and baseline else []
        benchmarks, unfinished = only_rows(benchmarks_of(runs, display_names), shown), unfinished_table(runs)
        if baseline:
            require_row(benchmarks, baseline, "baseline")
        attention = list(
            _attention(benchmarks, [images] if isinstance(images, str | os.PathLike) else images, compare, backbone)
        )
        first = Path(paths[0]).expanduser().resolve()
        folder = (
            local_path(output, "A report")
            if output
            else (first if len(paths) == 1 and first.is_dir() else first.parent) / "report"
        )

        sections = [
            Section(each.title, [*tables_of(each, convention, baseline, chosen), settings_table(each)], each.csv_title)
            for each in benchmarks
        ]
        plots = [_plots(each) for each in benchmarks]
        suffixes = [f"-benchmark{number}" * (len(benchmarks) > 1) for number in range(1, len(benchmarks) + 1)]
        overview = overview_table(benchmarks, chosen if columns else chosen[:1], convention)
        sections.append(Section("", [table for table in (overview, unfinished) if table.rows]))
        plots.append(chain(comparisons.swept_plots(benchmarks, display_names), attention))
        return _write(
            folder,
            list(zip(sections, plots, [*suffixes, ""], strict=True)),
            f"Report on {', '.join(Path(path).absolute().name for path in paths[:3])}",
        )


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _plots(benchmark: Benchmark) -> Iterator[Plot]:
    yield from comparisons.comparison_plots(benchmark)
    yield run_figures.holdings_plot(benchmark.sample)
    for number, row in enumerate(benchmark.shown[:_MOST_ROWS_WITH_MATRICES], 1):
        yield from run_figures.run_plots(row.first, row.label.display, number)


def _attention(
    benchmarks: list[Benchmark], paths: Sequence[PathLike], compare: Sequence[str], backbone: PathLike | None
) -> Iterator[Plot]:
    if not paths:
        if compare:
            raise C2PromptError("There are rows to compare, but no images to draw their attention over. Give some.")
        return
    found = find_images(paths)
    if len(found) > _MOST_IMAGES:
        raise C2PromptError(f"Attention is drawn over at most {_MOST_IMAGES} images, but there are {len(found)}.")
    pictures = [read_image(name, read) for name, read in found.items()]
    prompted = (
        row for each in benchmarks for row in each.shown if row.first.results.get("parameters", {}).get("prompts", 1)
    )
    rows = [require_row(benchmarks, name, "row to compare") for name in compare] or list(islice(prompted, 2))
    if not rows:
        raise C2PromptError("No finished run here has prompts, so there is no attention to draw.")
    maps = {}
    for row in rows:
        model = load(
            row.first.folder, backbone=backbone, client=0 if row.fields["federation.mode"] == "alone" else None
        )
        maps[row.label.display + " " * (row.label.display in maps)] = model.views(pictures), model.attention(pictures)
    yield run_figures.attention_plot([Path(name).name for name in found], maps)


def _clear(folder: Path) -> None:
    """Removes an earlier report's files. Refuses if such files are in a folder that no report has marked."""
    ours = [file for file in folder.glob("*") if re.fullmatch(_TABLE_FILES, file.name)]
    ours += [file for file in folder.glob("figures/*") if re.fullmatch(_FIGURE_FILES, file.name)]
    if ours and not (folder / _MARKER).exists():
        raise C2PromptError(
            f"{folder} is not a report's folder, and {ours[0].name} there would be lost. Give another output."
        )
    for file in ours:
        file.unlink()


def _write(folder: Path, parts: list[tuple[Section, Iterable[Plot], str]], title: str) -> Report:
    _clear(folder)
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    sections, files, shown = [section for section, _, _ in parts], {}, []
    for section, plots, suffix in parts:
        for table in section.tables:
            (folder / f"{table.name}{suffix}.csv").write_text(
                formats.table_as_csv(section.csv_title, table), "utf-8-sig", "replace"
            )
        figures = []
        for name, caption, figure in plots:
            files[name + suffix] = png = folder / "figures" / f"{name}{suffix}.png"
            figure.savefig(png, dpi=170)
            figure.savefig(png.with_suffix(".pdf"))
            figures.append({"name": png.stem, "caption": caption, "png": base64.b64encode(png.read_bytes()).decode()})
        shown.append((section, figures))
    template = jinja2.Template(
        resources.files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True, trim_blocks=True
    )
    written = {
        "tables.md": formats.as_markdown(sections),
        "tables.tex": formats.as_latex(sections),
        "report.html": template.render(title=title, parts=shown),
    }
    for name, text in written.items():
        (folder / name).write_text(text, "utf-8", "replace")
    return Report(folder / "report.html", files, sections)
