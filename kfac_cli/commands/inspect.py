"""`inspect`: what every array is, in one pass and with no eigenvalues."""

from collections.abc import Sequence
from functools import partial

from kfac_cli.commands.analysis import succeeded
from kfac_cli.commands.selection import Selection, note_passed_over, open_sources
from kfac_cli.core.survey import survey
from kfac_cli.io.contents import NotNumbers, Unreadable
from kfac_cli.report import Column, Report
from kfac_cli.workers import Job, Workers

COLUMNS = (
    Column("source", "source"),
    Column("name", "name"),
    Column("shape", "shape"),
    Column("dtype", "type"),
    Column("trace", "trace"),
    Column("frobenius", "norm"),
    Column("min", "min"),
    Column("max", "max"),
    Column("non_finite", "not finite"),
    Column("zero_rows", "zero rows"),
    Column("asymmetry", "asymmetry"),
)


def inspect(texts: Sequence[str], selection: Selection) -> Report:
    report = Report("inspect", COLUMNS, {"raw": selection.raw})
    report.heading.append("norm = ||M||_F, asymmetry = ||M - M^T||_F / ||M||_F")
    sources, subjects = open_sources(texts, selection.raw, report), []
    for source in sources:
        entries = [entry for entry in source.entries if selection.covers(entry)]
        text = [entry.name for entry in entries if isinstance(entry.array, NotNumbers)]
        note_passed_over(report, source, text, "not numbers")
        for entry in entries:
            if not isinstance(entry.array, Unreadable):
                subjects.append((source, entry))
            elif not isinstance(entry.array, NotNumbers):
                report.errors.append(str(entry.array.error()))
    if not subjects and not report.errors:
        raise selection.nothing_matched(sources, "array of numbers")
    jobs = [Job(partial(survey, entry.array), entry.array.label) for _, entry in subjects]
    for (source, entry), facts in succeeded(subjects, Workers().each(jobs, "Reading"), report):
        report.rows.append(
            {
                "source": source.text,
                "name": entry.name,
                "shape": entry.array.shape,
                "dtype": entry.array.dtype,
                "trace": facts.trace,
                "frobenius": facts.frobenius,
                "min": facts.min,
                "max": facts.max,
                "non_finite": facts.bad.total,
                "zero_rows": facts.zero_rows,
                "asymmetry": facts.asymmetry,
            }
        )
    return report
