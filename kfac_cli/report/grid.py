"""Lays rows out in columns that fit the page, with nothing cropped."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from kfac_cli.report.content import Column, Row
from kfac_cli.report.terminal import STYLES, Page, StyledText, show

# The spaces between two columns.
GAP = 2


class _Strip(NamedTuple):
    """One column, ready to print."""

    title: str
    cells: list[StyledText]
    width: int
    left_aligned: bool


def write_record(page: Page, columns: Sequence[Column], row: Row) -> None:
    """Write a single row, with a line for each column."""
    width = max(len(column.title) for column in columns) + GAP
    for column in columns:
        page.line((column.title.ljust(width), "dim"), _cell(column, row))


def write_grid(page: Page, columns: Sequence[Column], rows: Sequence[Row]) -> None:
    """Write `rows` as one table, whose first column names them.

    If that is too wide, titles take two lines, then long names get lines of their own, and then
    the columns are split among several tables.
    """
    strips = [_strip(column, rows, two_line_title=False) for column in columns]
    if _width(strips) > page.width:
        strips = [_strip(column, rows, two_line_title=True) for column in columns]
    names, *others = strips
    names_on_own_lines = _width(strips) > page.width and names.width > page.width // 4
    first = names
    if names_on_own_lines:
        first = _Strip("", [("", "")] * len(rows), width=0, left_aligned=True)
    for number, table in enumerate(_split(first, others, page.width)):
        if number > 0:
            page.line()
        lines = _header(page, table)
        for index, name in enumerate(names.cells):
            if names_on_own_lines:
                lines.append(Text.assemble(name))
            lines.append(_line(table, index))
        page.styled(*lines)


def _cell(column: Column, row: Row) -> StyledText:
    """Return the text and the style of `row`'s value in `column`."""
    value = row[column.key]
    style = ""
    if column.key == "status":
        style = STYLES.get(value, "")
    elif column.key == "non_finite" and value:
        style = STYLES["non-finite"]
    return show(value), style


def _strip(column: Column, rows: Sequence[Row], two_line_title: bool) -> _Strip:
    title = column.title.replace(" ", "\n", 1) if two_line_title else column.title
    cells = [_cell(column, row) for row in rows]
    widths = [len(line) for line in title.split("\n")]
    widths += [cell_len(text) for text, _ in cells]
    holds_words = any(isinstance(row[column.key], str | list) for row in rows)
    return _Strip(title, cells, max(widths), left_aligned=holds_words)


def _width(strips: Sequence[_Strip]) -> int:
    return sum(strip.width + GAP for strip in strips) - GAP


def _split(first: _Strip, others: Sequence[_Strip], width: int) -> list[list[_Strip]]:
    """Return tables that each have `first`, and as many `others` as fit `width` or at least one."""
    tables = [[first]]
    for strip in others:
        current = tables[-1]
        if len(current) > 1 and _width([*current, strip]) > width:
            tables.append([first, strip])
        else:
            current.append(strip)
    return tables


def _header(page: Page, strips: Sequence[_Strip]) -> list[Text]:
    """Return the titles and the rule under them. At the table's own width Rich crops nothing."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for strip in strips:
        table.add_column(
            strip.title, width=strip.width, justify="left" if strip.left_aligned else "right"
        )
    options = page.console.options.update_width(_width(strips) + GAP)
    lines = []
    for segments in page.console.render_lines(table, options, pad=False):
        parts = [(segment.text, segment.style or "") for segment in segments]
        lines.append(Text.assemble(*parts))
    return lines


def _line(strips: Sequence[_Strip], index: int) -> Text:
    """Return one row, padded here: Rich's table would take longer than most commands' work."""
    parts: list[str | StyledText] = []
    for strip in strips:
        text, style = strip.cells[index]
        padding = " " * (strip.width - cell_len(text))
        if strip.left_aligned:
            parts += [(text, style), padding + " " * GAP]
        else:
            parts += [padding, (text, style), " " * GAP]
    return Text.assemble(*parts)
