"""The default output: a heading, the rows, small results, and a summary."""

import io
import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple, TextIO

from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from kfac_cli.report.content import Column, Histogram, Report, Row
from kfac_cli.report.data import skipped_lines
from kfac_cli.report.findings import write_findings
from kfac_cli.report.history import checkpoint_lines, write_story
from kfac_cli.report.terminal import STYLES, Page, show
from kfac_cli.text import log_safe, plain

GAP = 2


def as_text(report: Report) -> str:
    """The table, with the messages that the command puts on standard error."""
    write_table(report, text := io.StringIO())
    for kind in ("note", "warning", "error"):
        for message in report.messages(kind):
            print(log_safe(f"{kind}: {plain(message)}"), file=text)
    return text.getvalue().rstrip()


def write_table(report: Report, stream: TextIO, show_skipped: bool = False) -> None:
    page, story = Page(stream), report.run is not None
    for i, line in enumerate(report.heading):
        page.paragraph(line, "dim" if i or (report.verdicts and not story) else "bold", hang="  ")
    for line in map(str, report.layouts):
        page.paragraph(line, "dim", hang="  ")
    if story:
        write_story(page, report)
        _write_checkpoints(page, report)
    elif report.verdicts:
        write_findings(page, report)
    else:
        _write_rows(page, report)
    for name, values in report.values.items():
        _write_values(page, name, values)
    if report.histograms:
        _write_histograms(page, report.histograms)
    if show_skipped and report.skipped:
        page.line()
        page.line(("skipped", "bold"))
        for line in skipped_lines(report):
            page.paragraph(line, indent="  ", hang="  ")
    if report.summary:
        page.line()
    for line in report.summary[:-1]:
        page.paragraph(line)
    for line in report.summary[-1:]:
        page.paragraph(line, "" if report.passed else "bold red")


def _write_rows(page: Page, report: Report) -> None:
    columns = [c for c in report.columns if c.title and c.key != "source"]
    columns = [c for c in columns if any(row[c.key] is not None for row in report.rows)]
    if all((row.get("layer") or "") in row.get("name", "") for row in report.rows):
        columns = [c for c in columns if c.key != "layer"]
    sections = [list(g) for _, g in itertools.groupby(report.rows, lambda row: row.get("source"))]
    # One table serves many files that each hold one array.
    if len(sections) > 1 and len(sections) == len(report.rows):
        sections = [[row | {"name": _located(row)} for row in report.rows]]
    for rows in sections:
        page.line()
        if len(sections) > 1:
            page.line((rows[0]["source"], "bold"))
        if len(report.rows) == 1:
            _write_record(page, columns, rows[0])
        else:
            _write_grid(page, columns, rows)


def _write_checkpoints(page: Page, report: Report) -> None:
    source, step, *columns = report.columns
    rows = report.rows
    if report.parameters["layers"]:
        rows = [row | {"layer": row["layer"] or row["name"]} for row in rows]
        columns = [
            c
            for key in ("layer", "trace", "weight_norm", "change", "status", "rules")
            for c in columns
            if c.key == key
        ]
        columns.insert(1, step)
    else:
        columns = [source, step, *columns]
        rows = checkpoint_lines(
            [row | {"source": os.path.basename(row["source"].rstrip("/"))} for row in rows]
        )
    page.line()
    _write_grid(page, [c for c in columns if any(row[c.key] is not None for row in rows)], rows)


def _located(row: Row) -> str:
    return str(row["source"] if row["name"] in row["source"] else f"{row['source']}:{row['name']}")


def _style(column: Column, row: Row) -> str:
    if column.key == "non_finite" and row[column.key]:
        return STYLES["non-finite"]
    return STYLES.get(row[column.key], "") if column.key == "status" else ""


def _write_record(page: Page, columns: Sequence[Column], row: Row) -> None:
    width = max(len(column.title) for column in columns) + GAP
    for column in columns:
        page.line((column.title.ljust(width), "dim"), (show(row[column.key]), _style(column, row)))


class _Strip(NamedTuple):
    """One column, ready to print."""

    title: str
    cells: list[tuple[str, str]]  # the text and its style
    width: int
    words: bool


def _write_grid(page: Page, columns: Sequence[Column], rows: Sequence[Row]) -> None:
    """One table if it fits. If not, long names get their own line and the columns may be split."""
    strips = [_strip(column, rows, stacked=False) for column in columns]
    if _width(strips) > page.width:
        strips = [_strip(column, rows, stacked=True) for column in columns]
    key = strips[0]
    apart = _width(strips) > page.width and key.width > page.width // 4
    lead = _Strip("", [("", "")] * len(rows), 0, True) if apart else key
    parts = [[lead]]
    for strip in strips[1:]:
        if parts[-1][1:] and _width([*parts[-1], strip]) > page.width:
            parts.append([lead])
        parts[-1].append(strip)
    for i, part in enumerate(parts):
        lines = [*([Text()] if i else []), *_header(page, part)]
        for k, name in enumerate(key.cells):
            lines += [Text.assemble(name)] * apart + [_line(part, k)]
        page.styled(*lines)


def _width(strips: Sequence[_Strip]) -> int:
    return sum(strip.width + GAP for strip in strips) - GAP


def _line(strips: Sequence[_Strip], row: int) -> Text:
    """The widths are known, and Rich would take longer over a row than most commands' work."""
    parts: list[str | tuple[str, str]] = []
    for _, cells, width, words in strips:
        room = " " * (width - cell_len(cells[row][0]))
        parts += [cells[row], room + " " * GAP] if words else [room, cells[row], " " * GAP]
    return Text.assemble(*parts)


def _header(page: Page, strips: Sequence[_Strip]) -> list[Text]:
    """At the table's own width, which leaves Rich nothing to crop."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for title, _, width, words in strips:
        table.add_column(title, width=width, justify="left" if words else "right")
    options = page.console.options.update_width(_width(strips) + GAP)
    return [
        Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        for segments in page.console.render_lines(table, options, pad=False)
    ]


def _strip(column: Column, rows: Sequence[Row], stacked: bool) -> _Strip:
    title = column.title.replace(" ", "\n", 1) if stacked else column.title
    cells = [(show(row[column.key]), _style(column, row)) for row in rows]
    width = max(*map(len, title.split("\n")), *(cell_len(text) for text, _ in cells))
    return _Strip(title, cells, width, any(isinstance(row[column.key], str | list) for row in rows))


def _write_values(page: Page, name: str, values: list[list[float]]) -> None:
    cells = [[show(float(value)) for value in row] for row in values]
    widths = [max(map(len, column)) + GAP for column in zip(*cells, strict=True)]
    if sum(widths) <= page.width:
        page.line()
        page.line((name, "bold"))
        for row in cells:
            page.line("".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))


def _write_histograms(page: Page, histograms: Sequence[Histogram]) -> None:
    levels = " ▁▂▃▄▅▆▇█" if page.unicode else " .:-=+*#@"
    first, bins = histograms[0], len(histograms[0].counts)
    room = max(0, page.width - bins - 18)
    indent = min(room, max(cell_len(plain(h.name)) for h in histograms)) + 1
    page.line()
    page.line(("histogram of log10(eigenvalue)", "bold"))
    low, high = f"1e{first.low}", f"1e{first.high}"
    page.line((f"{' ' * indent}{low}{high.rjust(bins + 2 - len(low))}  under floor", "dim"))
    for histogram in histograms:
        name, tallest = plain(histogram.name), max(1, *histogram.counts)
        if cell_len(name) >= indent:
            page.line(name)
            name = ""
        bars = "".join(levels[-(-8 * n // tallest)] for n in histogram.counts)
        share = f"{100 * histogram.unresolved:.3g}%".rjust(13)
        page.line(name + " " * (indent - cell_len(name)), ("|", "dim"), bars, ("|", "dim"), share)
