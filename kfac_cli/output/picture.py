"""Pictures of spectra: a panel each for a few, and a row each for many."""

import importlib.util
import math
import os
import textwrap
import warnings
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from kfac_cli.errors import OutputError
from kfac_cli.model.arrays import Floats
from kfac_cli.spelling import option
from kfac_cli.text import plain

FORMATS = ".png", ".svg", ".pdf"
# What a format would otherwise stamp with the time. The same input should give the same file.
UNDATED: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
STYLE: Any = {"svg.hashsalt": "kfac", "svg.fonttype": "none", "font.size": 9}
VALUE_COLOUR = "#1f5fa8"
FLOOR_COLOUR = "#777777"
DAMPING_COLOUR = "#d1491f"

# Three rows of four panels fill a screen.
MOST_PANELS = 12
PANEL_COLUMNS = 4
# In a panel, more dots than this would run together, and a longer title would be wider than it.
MOST_DOTS = 64
TITLE_WIDTH = 42
# With more rows than this the picture stops growing, and only some of them are labelled.
MOST_LABELS = 400
LABEL_WIDTH = 90
# Enough ticks in a row for their density to show, and few enough for the file to stay small.
MOST_TICKS = 200
TICK_HALF_HEIGHT = 0.36


class Curve(NamedTuple):
    """The spectrum of one factor or layer."""

    name: str
    values: Floats  # ascending, 0 where not above the floor; all `size` of them, or quantiles
    size: int  # how many eigenvalues there are
    floor: float  # the noise floor, below which an eigenvalue is only rounding


def require_format(path: str) -> None:
    """Raise OutputError unless `path` ends in one of FORMATS, and matplotlib is installed."""
    if _extension(path) not in FORMATS:
        raise OutputError(f"{option('plot', path)} must end in {', '.join(FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise OutputError(
            f"{option('plot')} needs matplotlib. Install kfac-cli with the extra plot."
        )


def draw(stream: IO[bytes], path: str, curves: Sequence[Curve], damping: float | None) -> None:
    """Write a picture of `curves` to `stream`, in the format that `path` ends in.

    A `damping` is drawn as a dashed line across every spectrum.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    kind = _extension(path).removeprefix(".")
    with rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(layout="constrained")
        if len(curves) <= MOST_PANELS:
            _draw_panels(figure, curves, damping)
        else:
            _draw_rows(figure, curves, damping)
        _draw_legend(figure, damping)
        figure.savefig(stream, format=kind, dpi=130, metadata=UNDATED.get(kind))


def _extension(path: str) -> str:
    _, extension = os.path.splitext(path)
    return extension.lower()


def _draw_legend(figure: Any, damping: float | None) -> None:
    from matplotlib.lines import Line2D

    values = Line2D([], [], color=VALUE_COLOUR, label="eigenvalues")
    floor = Line2D(
        [], [], color=FLOOR_COLOUR, linestyle=":", marker="D", markersize=3, label="noise floor"
    )
    keys = [values, floor]
    if damping:
        label = f"damping {damping:g}"
        keys.append(Line2D([], [], color=DAMPING_COLOUR, linestyle="--", label=label))
    figure.legend(handles=keys, loc="outside upper center", ncols=3, frameon=False)


def _under_floor(curve: Curve) -> str:
    """Return a label for the share of eigenvalues that cannot be drawn, or "" if there are none."""
    share = float((curve.values <= 0).mean())
    return f"{100 * share:.3g}% under the floor" if share else ""


def _draw_panels(figure: Any, curves: Sequence[Curve], damping: float | None) -> None:
    """Draw a grid with a panel for each curve."""
    # Four panels read better as a square than as one long row.
    columns = 2 if len(curves) == 4 else min(len(curves), PANEL_COLUMNS)
    rows = math.ceil(len(curves) / columns)
    # In inches: a size for each panel, and room for the legend.
    width = max(5.5, 3.4 * columns)
    height = 2.7 * rows + 0.6
    figure.set_size_inches(width, height)
    for index, curve in enumerate(curves):
        index_range = 0.5, curve.size + 0.5
        axes = figure.add_subplot(rows, columns, index + 1, yscale="log", xlim=index_range)
        _draw_panel(axes, curve, damping)
        if index % columns == 0:
            axes.set_ylabel("eigenvalue")


def _draw_panel(axes: Any, curve: Curve, damping: float | None) -> None:
    """Draw one curve's eigenvalues against their index, from the largest down."""
    values = curve.values[::-1]
    indices = np.linspace(1, curve.size, len(values))
    visible = values > 0
    marker = "o" if visible.sum() <= MOST_DOTS else ""
    axes.plot(indices[visible], values[visible], color=VALUE_COLOUR, marker=marker, markersize=3)
    if curve.floor > 0:
        axes.axhline(curve.floor, color=FLOOR_COLOUR, linestyle=":")
    if damping:
        axes.axhline(damping, color=DAMPING_COLOUR, linestyle="--")

    axes.set_title(textwrap.fill(plain(curve.name), TITLE_WIDTH), fontsize=9, parse_math=False)
    note = _under_floor(curve)
    axes.set_xlabel(f"index ({note})" if note else "index")
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.grid(alpha=0.2)


def _draw_rows(figure: Any, curves: Sequence[Curve], damping: float | None) -> None:
    """Draw one chart with a row for each curve, and a tick in it for each eigenvalue."""
    names = [plain(curve.name)[-LABEL_WIDTH:] for curve in curves]
    # In inches: the chart and its margins, and a size for each character and each labelled row.
    width = 8 + 0.06 * max(len(name) for name in names)
    height = 1.4 + 0.16 * min(len(curves), MOST_LABELS)
    figure.set_size_inches(width, height)
    axes = figure.add_subplot(xscale="log", xlabel="eigenvalue", ylim=(len(curves), -1))

    ticks = [_ticks(curve) for curve in curves]
    row_of_tick = np.repeat(np.arange(len(curves)), [len(values) for values in ticks])
    axes.vlines(
        np.concatenate(ticks),
        row_of_tick - TICK_HALF_HEIGHT,
        row_of_tick + TICK_HALF_HEIGHT,
        color=VALUE_COLOUR,
        linewidth=0.9,
        alpha=0.6,
    )
    # A floor of zero has no place on a logarithmic axis, and NaN is not drawn.
    floors = [curve.floor or math.nan for curve in curves]
    axes.plot(floors, range(len(curves)), "D", color=FLOOR_COLOUR, markersize=3)
    if damping:
        axes.axvline(damping, color=DAMPING_COLOUR, linestyle="--")

    labelled = range(0, len(curves), math.ceil(len(curves) / MOST_LABELS))
    axes.set_yticks(labelled, [names[row] for row in labelled], fontsize=7, parse_math=False)
    notes = [_under_floor(curves[row]) for row in labelled]
    right = axes.secondary_yaxis("right")
    right.set_yticks(labelled, notes, fontsize=7, color=FLOOR_COLOUR)
    right.tick_params(length=0)
    axes.tick_params(axis="x", top=True, labeltop=True)
    axes.grid(alpha=0.2)


def _ticks(curve: Curve) -> Floats:
    """Return those of up to MOST_TICKS evenly spaced quantiles that lie above the floor."""
    count = min(MOST_TICKS, len(curve.values))
    positions = np.linspace(0, len(curve.values) - 1, count).astype(int)
    quantiles: Floats = curve.values[positions]
    return quantiles[quantiles > 0]
