"""What a command returns, to the command line and to Python alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from kfac_cli.errors import KfacError
from kfac_cli.report.chart import Chart
from kfac_cli.spelling import Spelling, as_flags, as_keywords
from kfac_cli.text import natural

Row = dict[str, Any]
Severity = Literal["error", "warning"]


class Column(NamedTuple):
    """A key of every row. `title` is its heading in the table, which leaves out untitled ones."""

    key: str
    title: str = ""


@dataclass(frozen=True)
class Finding:
    """A verdict on an array or a layer.

    `evidence` is particular to it; `advice` (cause and remedy) may be shared by many findings.
    `arrays` are the (source, name) of the rows that it counts against.
    """

    rule: str
    severity: Severity
    source: str
    name: str
    evidence: str = field(repr=False)
    advice: str = field(repr=False)
    arrays: tuple[tuple[str, str], ...] = field(repr=False)
    damping: float | None = None
    layer: str | None = None
    rank: int | None = None
    step: int | None = None
    relative_damping: float | None = None

    @property
    def title(self) -> str:
        """Its name, after the one in the user's model where that says more."""
        if self.step is not None:
            return f"{self.layer or self.name or 'the run'} at step {self.step}"
        return (
            self.name
            if not self.layer or self.layer in self.name
            else f"{self.layer} ({self.name})"
        )

    @property
    def message(self) -> str:
        return as_flags(f"{self.evidence}. {self.advice}")


class Message(NamedTuple):
    """A line for standard error. An `error` makes the result incomplete."""

    kind: Literal["note", "warning", "error"]
    text: str


class Recognised(NamedTuple):
    source: str
    layout: str
    action: str

    def __str__(self) -> str:
        return f"{self.source}: {self.layout} layout, {self.action}"


class Skipped(NamedTuple):
    """An array, or with no `name` a whole file, that was found and not judged."""

    source: str
    name: str | None
    reason: str


# A KfacError is trouble with a whole source, which Python callers get as an exception.
Remark = Message | Recognised | Skipped | KfacError


def troubled(remarks: Sequence[Remark]) -> bool:
    return any(
        isinstance(x, KfacError) or (isinstance(x, Message) and x.kind == "error") for x in remarks
    )


class Histogram(NamedTuple):
    """Counts of eigenvalues in equal steps of log10 from 10**low to 10**high."""

    name: str
    low: int
    high: int
    counts: list[int]
    unresolved: float  # the share that is not above the noise floor, and so not in `counts`


@dataclass(frozen=True, repr=False)
class Result:
    """`passed`, `rows`, `findings`, `skipped`, `errors` and `to_dict()` are public."""

    command: str
    columns: Sequence[Column]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    remarks: Sequence[Remark] = ()
    # For people: the formula and shapes above the table, small results and pictures below it.
    heading: Sequence[str] = ()
    closing: Sequence[str] = ()
    values: Mapping[str, list[list[float]]] = field(default_factory=dict)
    histograms: Sequence[Histogram] = ()
    findings: list[Finding] = field(default_factory=list)
    verdicts: bool = False  # do the findings stand in for the rows in the table?
    judged: int = 0  # how many arrays of curvature the findings rest on
    files: Mapping[str, str] = field(default_factory=dict)  # each source's path
    strict: bool = False
    gate_failed: bool = False
    chart: Chart | None = None

    def __post_init__(self) -> None:
        rows = [{key: _plain(row[key]) for key, _ in self.columns} for row in self.rows]
        object.__setattr__(self, "rows", rows)

    def __bool__(self) -> bool:
        """Return `passed`, so that `assert result` fails when the command would."""
        return self.passed

    @property
    def passed(self) -> bool:
        """Would the command exit 0?"""
        return not (self.gate_failed or troubled(self.remarks))

    @property
    def errors(self) -> list[str]:
        """What could not be read or worked out."""
        return self.said("error")

    @property
    def layouts(self) -> list[Recognised]:
        return [remark for remark in self.remarks if isinstance(remark, Recognised)]

    @property
    def skipped(self) -> list[Row]:
        """`source`, `name` and `reason` of all that was found and not judged."""
        first = {x[:2]: x for x in reversed(self.remarks) if isinstance(x, Skipped)}
        found = sorted(first.values(), key=lambda x: (natural(x.source), natural(x.name or "")))
        return [x._replace(reason=as_keywords(x.reason))._asdict() for x in found]

    @property
    def summary(self) -> list[str]:
        """The lines under the table. The last has the verdict, and counts what was skipped."""
        skipped = len({x[:2] for x in self.remarks if isinstance(x, Skipped)})
        *lines, last = [*map(as_keywords, self.closing)] or [""]
        last = f"{last} Skipped {skipped}.".lstrip() if skipped else last
        return [*lines, last] if last else lines

    def said(self, kind: str) -> list[str]:
        lines = (Message("error", x.text) if isinstance(x, KfacError) else x for x in self.remarks)
        texts = (x.text for x in lines if isinstance(x, Message) and x.kind == kind)
        return [as_keywords(text) for text in dict.fromkeys(texts)]

    def spelt(self, spell: Spelling) -> Self:
        """This result with the options in its sentences spelt out."""

        def remark(x: Remark) -> Remark:
            if isinstance(x, KfacError | Message):
                return Message(getattr(x, "kind", "error"), spell(x.text))
            return x._replace(reason=spell(x.reason)) if isinstance(x, Skipped) else x

        return replace(
            self,
            remarks=[*map(remark, self.remarks)],
            heading=[*map(spell, self.heading)],
            closing=[*map(spell, self.closing)],
            findings=[
                replace(f, evidence=spell(f.evidence), advice=spell(f.advice))
                for f in self.findings
            ],
        )

    def delivered(self) -> Self:
        """This result. If a whole source failed, it is raised with that error as its `partial`."""
        for remark in self.remarks:
            if isinstance(remark, KfacError):
                remark.partial = self
                raise remark
        return self

    def to_dict(self) -> dict[str, Any]:
        """What the command prints as JSON."""
        from kfac_cli.report.data import document

        return document(self.spelt(as_flags))

    def to_html(self) -> str:
        from kfac_cli.report.html import page

        return page(self.spelt(as_flags))

    def __str__(self) -> str:
        from kfac_cli.report.table import as_text

        return as_text(self.spelt(as_keywords))

    def __repr__(self) -> str:
        tally = f"{len(self.rows)} rows, {len(self.findings)} findings"
        return f"<{self.command} result: passed={self.passed}, {tally}>"


@dataclass(frozen=True, repr=False)
class History(Result):
    """It adds the steps of the first checkpoint with an error, and of the last sound one."""

    first_bad: int | None = None
    last_good: int | None = None
    last_good_source: str | None = None


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, str) else list(value) if type(value) is tuple else value
