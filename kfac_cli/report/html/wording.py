"""The page's own words: its headline, and where each finding is."""

from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.report.content import Finding, Report
from kfac_cli.text import count, plain

# The zero-width non-joiner and joiner. Persian, the scripts of India and emoji are spelt with them.
JOINERS = "\u200c\u200d"


class Verdict(NamedTuple):
    """What heads the page."""

    outcome: str  # "passed", "failed" or "incomplete", for the exit codes 0, 1 and 2
    tone: str  # "ok", "warning" or "error"
    headline: str
    lines: Sequence[str]
    limits: Sequence[str]  # what was switched off, left out or beyond judging


class Listed(NamedTuple):
    """A finding as the page lists it."""

    number: int  # its index in `Report.findings`
    finding: Finding
    place: str


def readable(text: str) -> str:
    """Return `text` with the characters spelt out that could hide or reorder a part of it."""
    if text.isprintable():
        return text
    return "".join(character if character in JOINERS else plain(character) for character in text)


def findings_of(report: Report) -> list[Listed]:
    """Return the findings with the errors first, so that no warning can crowd out the cause."""
    name_sources = report.run is None and len(report.files) > 1
    listed = []
    for number, finding in enumerate(report.findings):
        place = f"{finding.source}:{finding.title}" if name_sources else finding.title
        listed.append(Listed(number, finding, place))
    return sorted(listed, key=lambda item: item.finding.severity != "error")


def verdict_of(report: Report) -> Verdict:
    """Return the head of the page. It is green only for a pass with no warning and no limit."""
    limits = [*report.caveats, *(f"Warning: {line}" for line in report.messages("warning"))]
    # The page unfolds each rule's explanation, so it needs no pointer to the command for that.
    summary = [line for line in report.summary if not line.startswith("`kfac explain")]
    lines = [*report.heading, *summary] if report.run else [*reversed(summary), *report.heading]
    if report.errors:
        headline = "Incomplete: not everything could be judged"
        if report.gate_failed and report.findings:
            headline = f"Incomplete, and failed: {_cause(report)}"
        return Verdict("incomplete", "error", headline, lines, limits)
    if not report.passed:
        return Verdict("failed", "error", _failure(report), lines, limits)
    reservations = []
    if report.findings:
        reservations.append(count(len(report.findings), "warning"))
    if limits:
        reservations.append("limits on what was judged")
    if reservations:
        headline = f"Passed, with {' and '.join(reservations)}"
        return Verdict("passed", "warning", headline, lines, limits)
    return Verdict("passed", "ok", "Passed", lines, limits)


def _failure(report: Report) -> str:
    if not report.findings:
        return "Failed"
    if any(finding.severity == "error" for finding in report.findings):
        return f"Failed: {_cause(report)}"
    return f"Failed under --strict: {_cause(report)}"


def _cause(report: Report) -> str:
    """Return the first error, or else the first warning, as in `zero in fc1/G`."""
    _, finding, place = findings_of(report)[0]
    if report.run and report.run.first_bad is None and finding.severity == "error":
        return f"{finding.rule} after the last checkpoint"
    return f"{finding.rule} in {place}"
