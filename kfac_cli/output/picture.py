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
MOST_PANELS = 12
MOST_LABELS = 400
VALUES, FLOOR, DAMPING = "#1f5fa8", "#777777", "#d1491f"


class Curve(NamedTuple):
    name: str
    values: Floats  # ascending, 0 where not above the floor; all `size` of them, or quantiles
    size: int
    floor: float


def require_format(path: str) -> None:
    if os.path.splitext(path)[1].lower() not in FORMATS:
        raise OutputError(f"{option('plot', path)} must end in {', '.join(FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise OutputError(
            f"{option('plot')} needs matplotlib. Install kfac-cli with the extra plot."
        )


def draw(stream: IO[bytes], path: str, curves: Sequence[Curve], damping: float | None) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    kind = os.path.splitext(path)[1][1:].lower()
    # The same input should give the same file.
    undated: Any = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    settings: Any = {"svg.hashsalt": "kfac", "svg.fonttype": "none", "font.size": 9}
    with rc_context(settings), warnings.catch_warnings(action="ignore"):
        figure = Figure(layout="constrained")
        (_panels if len(curves) <= MOST_PANELS else _rows)(figure, curves, damping)
        keys = [
            Line2D([], [], color=VALUES, label="eigenvalues"),
            Line2D(
                [], [], color=FLOOR, linestyle=":", marker="D", markersize=3, label="noise floor"
            ),
        ]
        if damping:
            keys.append(Line2D([], [], color=DAMPING, linestyle="--", label=f"damping {damping:g}"))
        figure.legend(handles=keys, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(stream, format=kind, dpi=130, metadata=undated)


def _under_floor(curve: Curve) -> str:
    share = float((curve.values <= 0).mean())
    return f"{100 * share:.3g}% under the floor" if share else ""


def _panels(figure: Any, curves: Sequence[Curve], damping: float | None) -> None:
    columns = len(curves) if len(curves) <= 3 else 2 if len(curves) == 4 else 4
    rows = math.ceil(len(curves) / columns)
    figure.set_size_inches(max(5.5, 3.4 * columns), 2.7 * rows + 0.6)
    for i, curve in enumerate(curves):
        axes = figure.add_subplot(rows, columns, i + 1, yscale="log", xlim=(0.5, curve.size + 0.5))
        values, places = curve.values[::-1], np.linspace(1, curve.size, len(curve.values))
        marker = "o" if (values > 0).sum() <= 64 else ""
        axes.plot(places[values > 0], values[values > 0], color=VALUES, marker=marker, markersize=3)
        if curve.floor > 0:
            axes.axhline(curve.floor, color=FLOOR, linestyle=":")
        if damping:
            axes.axhline(damping, color=DAMPING, linestyle="--")
        axes.set_title(textwrap.fill(plain(curve.name), 42), fontsize=9, parse_math=False)
        note = _under_floor(curve)
        axes.set_xlabel(f"index ({note})" if note else "index")
        axes.set_ylabel("" if i % columns else "eigenvalue")
        axes.locator_params(axis="x", integer=True, nbins=5)
        axes.grid(alpha=0.2)


def _rows(figure: Any, curves: Sequence[Curve], damping: float | None) -> None:
    names = [plain(curve.name)[-90:] for curve in curves]
    height = 1.4 + 0.16 * min(len(curves), MOST_LABELS)
    figure.set_size_inches(8 + 0.06 * max(map(len, names)), height)
    axes = figure.add_subplot(xscale="log", xlabel="eigenvalue", ylim=(len(curves), -1))
    # At most 200 quantiles a row, so that the ticks' density shows and the file stays small.
    picks = [
        c.values[np.linspace(0, len(c.values) - 1, min(200, len(c.values))).astype(int)]
        for c in curves
    ]
    x = np.concatenate([values[values > 0] for values in picks])
    y = np.repeat(np.arange(len(curves)), [(values > 0).sum() for values in picks])
    axes.vlines(x, y - 0.36, y + 0.36, color=VALUES, linewidth=0.9, alpha=0.6)
    floors = [curve.floor or math.nan for curve in curves]
    axes.plot(floors, range(len(curves)), "D", color=FLOOR, markersize=3)
    if damping:
        axes.axvline(damping, color=DAMPING, linestyle="--")
    labelled = range(0, len(curves), math.ceil(len(curves) / MOST_LABELS))
    axes.set_yticks(labelled, [names[i] for i in labelled], fontsize=7, parse_math=False)
    right = axes.secondary_yaxis("right")
    right.set_yticks(labelled, [_under_floor(curves[i]) for i in labelled], fontsize=7, color=FLOOR)
    right.tick_params(length=0)
    axes.tick_params(axis="x", top=True, labeltop=True)
    axes.grid(alpha=0.2)
