"""A map of layers against checkpoints or sources, which the HTML page draws."""

from typing import NamedTuple, Self


class Span(NamedTuple):
    """A matrix's range of eigenvalues."""

    name: str
    low: float
    high: float
    damping: float | None
    floor: float  # under which an eigenvalue cannot be told from rounding


class Lane(NamedTuple):
    """One layer. `scores` and each curve have a value for each column, or None."""

    title: str
    scores: list[float | None]  # how unusual it is there, from 0 to 1
    marks: dict[int, dict[str, str]]  # by column, the severity of each rule that fired
    curves: dict[str, list[float | None]]
    spans: list[Span]

    @classmethod
    def empty(cls, title: str, columns: int) -> Self:
        """Return a lane of so many `columns`, with no scores, marks or curves."""
        return cls(title, scores=[None] * columns, marks={}, curves={}, spans=[])

    def mark(self, column: int, severity: str, rule: str) -> None:
        """Record that `rule` fired for this layer in the column of that index."""
        self.marks.setdefault(column, {})[rule] = severity


class Chart(NamedTuple):
    """A lane for each layer, and a column for each step or source."""

    axis: str  # "step" or "source"
    columns: list[int] | list[str]
    lanes: list[Lane]
