"""What all figures share. They are narrow, so that they can be read on a phone and fit a paper's column."""

import textwrap
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from c2prompt_jax.base.text import printable

WIDTH = 4.8  # Inches.
STYLE: Any = {
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # A name may have dollar signs.
    "text.usetex": False,
    "pdf.fonttype": 42,
    "figure.constrained_layout.use": True,
}


class Plot(NamedTuple):
    name: str  # The stem of the figure's PNG and PDF files.
    caption: str
    figure: Figure


def one_panel(x_label: str, y_label: str, height: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, height))
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure, axes


def add_legend(figure: Figure, axes: Axes) -> None:
    """Adds a legend below the axes, and makes the figure taller to hold it."""
    handles, labels = axes.get_legend_handles_labels()
    columns = 2 if max(map(len, labels)) <= 20 else 1
    labels = [wrapped(label, 46) for label in labels]
    lines = sum(1 + label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-lines // columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


def whole_numbers(*axis: Any) -> None:
    for each in axis:
        each.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="…")
