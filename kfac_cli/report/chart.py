"""A map of layers against checkpoints or sources, which the HTML page draws."""

from typing import NamedTuple, Self


class Span(NamedTuple):
    """A matrix's range of eigenvalues."""

    name: str
    low: float
    high: float
    damping: float | None
    floor: float


class Lane(NamedTuple):
    """One layer. `scores` and each curve have a value for each column, or None."""

    title: str
    scores: list[float | None]  # how unusual it is there, from 0 to 1
    marks: dict[int, dict[str, str]]  # by column, the severity of each rule that fired
    curves: dict[str, list[float | None]]
    spans: list[Span]

    @classmethod
    def empty(cls, title: str, columns: int) -> Self:
        return cls(title, [None] * columns, {}, {}, [])

    def mark(self, column: int, severity: str, rule: str) -> None:
        self.marks.setdefault(column, {})[rule] = severity


class Chart(NamedTuple):
    axis: str  # "step" or "source"
    columns: list[int] | list[str]
    lanes: list[Lane]
