"""What a command found, as plain data. The renderers take this, and `Result` adds to it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from kfac_cli.report.chart import Chart
from kfac_cli.report.remarks import Message, Recognised, Remark, Skipped, as_message, troubled
from kfac_cli.spelling import Spelling, as_flags, as_keywords
from kfac_cli.text import natural

Row = dict[str, Any]
RowKey = tuple[str, str]  # a row's source and name
Severity = Literal["error", "warning"]


class Column(NamedTuple):
    """A key of every row. `title` is its heading in the table, which leaves out untitled ones."""

    key: str
    title: str = ""


@dataclass(frozen=True)
class Finding:
    """A verdict on an array or a layer.

    `evidence` is particular to it; `advice` (cause and remedy) may be shared by many findings.
    `arrays` are the rows that it counts against.
    """

    rule: str
    severity: Severity
    source: str
    name: str
    evidence: str = field(repr=False)
    advice: str = field(repr=False)
    arrays: tuple[RowKey, ...] = field(repr=False)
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
        if self.layer and self.layer not in self.name:
            return f"{self.layer} ({self.name})"
        return self.name

    @property
    def message(self) -> str:
        """The evidence and the advice, with options spelt as flags."""
        return as_flags(f"{self.evidence}. {self.advice}")


def by_row(findings: Iterable[Finding]) -> defaultdict[RowKey, list[Finding]]:
    """Return the findings that count against each row, in the order given."""
    against: defaultdict[RowKey, list[Finding]] = defaultdict(list)
    for finding in findings:
        for key in finding.arrays:
            against[key].append(finding)
    return against


class Histogram(NamedTuple):
    """Counts of eigenvalues in equal steps of log10 from 10**low to 10**high."""

    name: str
    low: int
    high: int
    counts: list[int]
    unresolved: float  # the share that is not above the noise floor, and so not in `counts`


class Passage(NamedTuple):
    """Prose under a heading, with an empty line between its paragraphs."""

    heading: str
    text: str


class Change(NamedTuple):
    """A recorded setting that differs at `step` from the checkpoint before."""

    step: int
    setting: str
    before: float | str | bool
    after: float | str | bool

    def __str__(self) -> str:
        before, after = (f"{x:.3g}" if type(x) is float else x for x in (self.before, self.after))
        return f"{self.setting} from {before} to {after} by step {self.step}"


class RunVerdict(NamedTuple):
    """What `history` concludes. Each is None where there is no such checkpoint."""

    first_bad: int | None  # the step of the first checkpoint with an error
    last_good: int | None  # the step of the last one from before the fault began
    last_good_source: str | None
    changes: Sequence[Change] = ()


@dataclass(frozen=True, repr=False)
class Report:
    """The rows, findings and remarks of one command."""

    command: str
    columns: Sequence[Column]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    remarks: Sequence[Remark] = ()
    # For people: the formula and shapes above the table, small results and pictures below it.
    heading: Sequence[str] = ()
    closing: Sequence[str] = ()
    caveats: Sequence[str] = ()  # what limits the verdict, and so stands beside it
    values: Mapping[str, list[list[float]]] = field(default_factory=dict)
    histograms: Sequence[Histogram] = ()
    passages: Sequence[Passage] = ()  # they stand in for the rows in the table
    findings: list[Finding] = field(default_factory=list)
    verdicts: bool = False  # do the findings stand in for the rows in the table?
    files: Mapping[str, str] = field(default_factory=dict)  # each source's path
    strict: bool = False
    gate_failed: bool = False
    # For the page: its drawings, and what `kfac explain` says of each rule that fired.
    chart: Chart | None = None
    explanations: Mapping[str, Sequence[Passage]] = field(default_factory=dict)
    run: RunVerdict | None = None

    def __post_init__(self) -> None:
        rows = [{key: _plain(row[key]) for key, _ in self.columns} for row in self.rows]
        object.__setattr__(self, "rows", rows)

    @property
    def passed(self) -> bool:
        """Whether the command would exit 0."""
        return not (self.gate_failed or troubled(self.remarks))

    @property
    def errors(self) -> list[str]:
        """What could not be read or worked out."""
        return self.messages("error")

    @property
    def layouts(self) -> list[Recognised]:
        """The libraries' layouts that were found."""
        return [remark for remark in self.remarks if isinstance(remark, Recognised)]

    @property
    def skipped(self) -> list[Row]:
        """`source`, `name` and `reason` of all that was found and not judged."""
        ordered = sorted(self._skipped(), key=lambda x: (natural(x.source), natural(x.name or "")))
        return [x._replace(reason=as_keywords(x.reason))._asdict() for x in ordered]

    @property
    def summary(self) -> list[str]:
        """The lines under the table. The last has the verdict, and counts what was skipped."""
        lines = [as_keywords(line) for line in self.closing]
        if skipped := self._skipped():
            verdict = lines.pop() if lines else ""
            lines.append(f"{verdict} Skipped {len(skipped)}.".lstrip())
        return lines

    def _skipped(self) -> list[Skipped]:
        """Return each thing that was skipped once, with the first reason that was given."""
        first: dict[tuple[str, str | None], Skipped] = {}
        for remark in self.remarks:
            if isinstance(remark, Skipped):
                first.setdefault((remark.source, remark.name), remark)
        return list(first.values())

    def messages(self, kind: str) -> list[str]:
        """Return the distinct messages of one kind: `note`, `warning` or `error`."""
        messages = map(as_message, self.remarks)
        texts = (message.text for message in messages if message and message.kind == kind)
        return [as_keywords(text) for text in dict.fromkeys(texts)]

    def spelt(self, spell: Spelling) -> Self:
        """Return this report with the options in its sentences spelt as flags or as keywords."""
        return replace(
            self,
            remarks=[_spelt(remark, spell) for remark in self.remarks],
            heading=[spell(line) for line in self.heading],
            closing=[spell(line) for line in self.closing],
            caveats=[spell(line) for line in self.caveats],
            findings=[
                replace(finding, evidence=spell(finding.evidence), advice=spell(finding.advice))
                for finding in self.findings
            ],
        )


def _spelt(remark: Remark, spell: Spelling) -> Remark:
    if message := as_message(remark):
        return Message(message.kind, spell(message.text))
    if isinstance(remark, Skipped):
        return remark._replace(reason=spell(remark.reason))
    return remark


def _plain(value: Any) -> Any:
    """Return a cell as JSON would give it back: a choice as its word, and a shape as a list."""
    if isinstance(value, str):
        return str(value)
    return list(value) if type(value) is tuple else value
