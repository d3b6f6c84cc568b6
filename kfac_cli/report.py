"""What a command returns. The renderers turn it into each output format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Row = dict[str, Any]
Severity = Literal["error", "warning"]


class Column(NamedTuple):
    """A key of every row. `title` is its heading in the table, which leaves out untitled ones."""

    key: str
    title: str = ""


class Finding(NamedTuple):
    """A verdict on an array or a layer.

    `evidence` is particular to it; `advice` (cause and remedy) may be shared by many findings.
    `arrays` are the (source, name) of the rows that it counts against.
    """

    rule: str
    severity: Severity
    source: str
    name: str
    evidence: str
    advice: str
    arrays: tuple[tuple[str, str], ...]
    damping: float | None = None

    @property
    def message(self) -> str:
        return f"{self.evidence}. {self.advice}"


@dataclass
class Report:
    command: str
    columns: Sequence[Column]
    parameters: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    layouts: list[tuple[str, str, str]] = field(default_factory=list)  # source, library, action
    # For people: the formula and shapes above the table, small results and pictures below it.
    heading: list[str] = field(default_factory=list)
    values: dict[str, list[list[float]]] = field(default_factory=dict)
    histograms: list["Histogram"] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    # For standard error.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    # Do the findings stand in for the rows in the table?
    verdicts: bool = False
    strict: bool = False
    gate_failed: bool = False

    @property
    def layout_lines(self) -> list[str]:
        return [f"{source}: {name} layout, {action}" for source, name, action in self.layouts]

    @property
    def exit_code(self) -> int:
        return 2 if self.errors else int(self.gate_failed)


class Histogram(NamedTuple):
    """Counts of eigenvalues in equal steps of log10 from 10**low to 10**high."""

    name: str
    low: int
    high: int
    counts: list[int]
    unresolved: float  # the share that is not above the noise floor, and so not in `counts`
