"""The default output: a heading, the rows, small results, and a summary."""

import io
import itertools
import textwrap
from collections.abc import Sequence
from typing import TextIO

from kfac_cli.report.content import Column, Passage, Report, Row
from kfac_cli.report.data import skipped_lines
from kfac_cli.report.findings import write_findings
from kfac_cli.report.grid import GAP, write_grid, write_record
from kfac_cli.report.histograms import write_histograms
from kfac_cli.report.history import write_history
from kfac_cli.report.terminal import Page, show
from kfac_cli.text import log_safe, plain

PROSE_WIDTH = 80


def as_text(report: Report) -> str:
    """Return the table, followed by the messages that the command puts on standard error."""
    stream = io.StringIO()
    write_table(report, stream)
    for kind in ("note", "warning", "error"):
        for message in report.messages(kind):
            print(log_safe(f"{kind}: {plain(message)}"), file=stream)
    return stream.getvalue().rstrip()


def write_table(report: Report, stream: TextIO, show_skipped: bool = False) -> None:
    """Write `report` for people. With `show_skipped`, list what was found and not judged."""
    page = Page(stream)
    _write_heading(page, report)
    if report.run is not None:
        write_history(page, report)
    elif report.verdicts:
        write_findings(page, report)
    elif report.passages:
        _write_passages(page, report.passages)
    else:
        _write_rows(page, report)
    for name, values in report.values.items():
        _write_values(page, name, values)
    if report.histograms:
        write_histograms(page, report.histograms)
    if show_skipped and report.skipped:
        page.line()
        page.line(("skipped", "bold"))
        for line in skipped_lines(report):
            page.paragraph(line, indent="  ", hang="  ")
    _write_summary(page, report)


def _write_heading(page: Page, report: Report) -> None:
    # The heading of `check` has only its settings, which must not draw the eye from the findings.
    has_title = report.run is not None or not report.verdicts
    for index, line in enumerate(report.heading):
        is_title = has_title and index == 0
        page.paragraph(line, "bold" if is_title else "dim", hang="  ")
    if report.run is not None:
        _write_caveats(page, report)
    for layout in report.layouts:
        page.paragraph(str(layout), "dim", hang="  ")


def _write_caveats(page: Page, report: Report) -> None:
    """Write what limits the verdict. That heads the table of `history`, and ends any other."""
    for line in report.caveats:
        page.paragraph(line, hang="  ")


def _write_passages(page: Page, passages: Sequence[Passage]) -> None:
    for index, passage in enumerate(passages):
        if index:
            page.line()
        page.line((passage.heading, "bold"))
        for paragraph in passage.text.split("\n\n"):
            # Prose is hard to read in long lines, even where there is room for them.
            for line in textwrap.wrap(
                paragraph, min(page.width, PROSE_WIDTH) - 2, break_on_hyphens=False
            ):
                page.line(f"  {line}")


def _write_summary(page: Page, report: Report) -> None:
    summary = report.summary
    if not summary:
        return
    *lines, verdict = summary
    page.line()
    for line in lines:
        page.paragraph(line)
    if report.run is None:
        _write_caveats(page, report)
    page.paragraph(verdict, "" if report.passed else "bold red")


def _write_rows(page: Page, report: Report) -> None:
    """Write a table for each source, or a single row as a list."""
    columns = shown_columns(report)
    by_source = itertools.groupby(report.rows, lambda row: row.get("source"))
    sections = [list(rows) for _, rows in by_source]
    # One table serves many files that each hold one array.
    if len(sections) > 1 and len(sections) == len(report.rows):
        sections = [[row | {"name": _address(row)} for row in report.rows]]
    for rows in sections:
        page.line()
        if len(sections) > 1:
            page.line((rows[0]["source"], "bold"))
        if len(report.rows) == 1:
            write_record(page, columns, rows[0])
        else:
            write_grid(page, columns, rows)


def shown_columns(report: Report) -> list[Column]:
    """Return the titled columns that say something. The source stands above its table instead."""
    hidden = {"source"}
    if all((row.get("layer") or "") in row.get("name", "") for row in report.rows):
        hidden.add("layer")
    columns = []
    for column in report.columns:
        has_values = any(row[column.key] is not None for row in report.rows)
        if column.title and has_values and column.key not in hidden:
            columns.append(column)
    return columns


def _address(row: Row) -> str:
    """Return the row's source, with its name unless the source already says it."""
    if row["name"] in row["source"]:
        return str(row["source"])
    return f"{row['source']}:{row['name']}"


def _write_values(page: Page, name: str, values: list[list[float]]) -> None:
    """Write a small matrix under its name, unless it is too wide for the page."""
    cells = [[show(float(value)) for value in row] for row in values]
    widths = [max(map(len, column)) + GAP for column in zip(*cells, strict=True)]
    if sum(widths) > page.width:
        return
    page.line()
    page.line((name, "bold"))
    for row in cells:
        page.line("".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))
