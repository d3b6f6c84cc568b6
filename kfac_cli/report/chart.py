"""A map of layers against checkpoints or sources, which the HTML page draws.

A finding is always given as its index in `Report.findings`.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Cell(NamedTuple):
    """A place in a lane where a finding shows."""

    column: int
    finding: int
    followed: bool = False  # the fault began in the layer that the finding names, and spread here


class Line(NamedTuple):
    """Values against steps. A step that has no value is left out, and a value may be NaN."""

    name: str
    steps: Sequence[int]
    values: Sequence[float]


class Plot(NamedTuple):
    """Lines that share a vertical axis."""

    title: str
    lines: Sequence[Line]


class Span(NamedTuple):
    """A matrix's range of eigenvalues."""

    low: float
    high: float
    damping: float | None
    floor: float  # under which an eigenvalue cannot be told from rounding
    is_bound: bool  # the eigenvalues were not computed, and only lie somewhere in this range


class Part(NamedTuple):
    """One array of a layer in one source, or the layer's whole curvature there."""

    name: str
    column: int
    findings: Sequence[int]
    span: Span | None = None
    remark: str = ""  # why a matrix has no span


class Lane(NamedTuple):
    """One layer. `history` gives it `curves`, and `check` gives it `parts`."""

    title: str
    aliases: Sequence[str]  # its other names, and those of its arrays
    tally: int  # how many of the chart's `noun` it stands for
    scores: Sequence[float | None]  # for each column: how unusual it is there, from 0 to 1
    cells: Sequence[Cell]
    curves: dict[str, list[float | None]]  # each has a value for each column, or None
    parts: Sequence[Part]


class Chart(NamedTuple):
    """A lane for each layer, and a column for each step or source."""

    axis: str  # "step" or "source"
    noun: str  # what the lanes are counted in, such as "layer"
    columns: list[int] | list[str]
    lanes: list[Lane]
    cells: Sequence[Cell] = ()  # where findings show in a run as a whole
    plots: Sequence[Plot] = ()  # of a run as a whole
