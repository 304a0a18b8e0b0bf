"""A curve for each row of a benchmark. Past a few, each gets a small panel of its own, with the others in grey."""

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from c2prompt_jax.study.canvas import WIDTH, add_legend, one_panel, wrapped

MOST_IN_ONE_PANEL = 8
_PANELS_ACROSS = 3
_MARKERS = "osD^vPX*"  # So that the curves can be told apart in black and white.


class Curve(NamedTuple):
    label: str
    x: np.ndarray
    y: np.ndarray
    spread: np.ndarray | None = None


def draw_curves(curves: list[Curve], x_label: str, y_label: str, marked: bool = True) -> tuple[Figure, list[Axes]]:
    if len(curves) > MOST_IN_ONE_PANEL:
        return _small_panels(curves, x_label, y_label, marked)
    figure, axes = one_panel(x_label, y_label)
    for index, curve in enumerate(curves):
        _draw(axes, curve, color=f"C{index}", marker=_MARKERS[index] if marked else None, markersize=5)
    add_legend(figure, axes)
    return figure, [axes]


def _small_panels(curves: list[Curve], x_label: str, y_label: str, marked: bool) -> tuple[Figure, list[Axes]]:
    down = math.ceil(len(curves) / _PANELS_ACROSS)
    figure = Figure((WIDTH, 0.6 + 1.15 * down))
    panels = list(figure.subplots(down, _PANELS_ACROSS, sharex=True, sharey=True, squeeze=False).flat)
    for axes, curve in zip(panels, curves, strict=False):
        for other in curves:
            axes.plot(other.x, other.y, color="0.85", linewidth=0.6)
        _draw(axes, curve, color="C0", marker="o" if marked else None, markersize=2.5)
        axes.set_title(wrapped(curve.label, 22), fontsize=8)
        axes.tick_params(labelsize=8)
    for axes in panels[len(curves) :]:
        axes.remove()
    for axes in panels[len(curves) - _PANELS_ACROSS : len(curves)]:
        axes.tick_params(labelbottom=True)
    figure.supxlabel(x_label, fontsize=10)
    figure.supylabel(y_label, fontsize=10)
    return figure, panels[: len(curves)]


def _draw(axes: Axes, curve: Curve, **style: Any) -> None:
    axes.plot(curve.x, curve.y, label=curve.label, linewidth=1.3, **style)
    if curve.spread is not None:
        bounds = curve.y - curve.spread, curve.y + curve.spread
        axes.fill_between(curve.x, *bounds, color=style["color"], alpha=0.12, linewidth=0)
