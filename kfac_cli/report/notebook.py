"""A report as a piece of HTML for a notebook: plain tables, with no script and no styles."""

import html
from collections.abc import Iterable, Sequence

from kfac_cli.report.content import Column, Report, Row
from kfac_cli.report.table import shown_columns
from kfac_cli.report.terminal import show
from kfac_cli.text import count, plain

# A notebook saves its output, so the thousands of rows of a large model would swell the file.
MOST_ROWS = 200
FINDING_COLUMNS = [Column(key, key) for key in ("severity", "rule", "name", "message")]
# Without these classes, Jupyter would typeset a name between two dollar signs as a formula.
NO_FORMULAS = "tex2jax_ignore mathjax_ignore"


def as_html(report: Report) -> str:
    """Return the heading, the findings, the rows, the summary and the messages of `report`."""
    parts = _paragraphs([*report.heading, *map(str, report.layouts)])
    findings = [
        {
            "severity": finding.severity,
            "rule": finding.rule,
            "name": finding.title,
            "message": f"{finding.evidence}. {finding.advice}",
        }
        for finding in report.findings
    ]
    parts += _table(FINDING_COLUMNS, findings, "findings")
    parts += _table(_row_columns(report), report.rows, "rows")
    parts += _paragraphs(report.summary)
    for kind in ("note", "warning", "error"):
        parts += _paragraphs(f"{kind}: {message}" for message in report.messages(kind))
    return "\n".join([f'<div class="{NO_FORMULAS}">', *parts, "</div>"])


def _row_columns(report: Report) -> list[Column]:
    """Return the columns of the terminal's table, after the source if there are several."""
    columns = shown_columns(report)
    if len({row.get("source") for row in report.rows}) > 1:
        return [Column("source", "source"), *columns]
    return columns


def _table(columns: Sequence[Column], rows: Sequence[Row], attribute: str) -> list[str]:
    """Return the lines of a table of `rows`, of which the result's `attribute` has them all."""
    if not rows:
        return []
    titles = "".join(f"<th>{_escaped(column.title)}</th>" for column in columns)
    lines = ["<table>", f"<thead><tr>{titles}</tr></thead>", "<tbody>"]
    for row in rows[:MOST_ROWS]:
        cells = "".join(f"<td>{_escaped(show(row[column.key]))}</td>" for column in columns)
        lines.append(f"<tr>{cells}</tr>")
    lines += ["</tbody>", "</table>"]
    if len(rows) > MOST_ROWS:
        left_out = count(len(rows) - MOST_ROWS, "more row")
        lines += _paragraphs([f"{left_out}: see result.{attribute}."])
    return lines


def _paragraphs(texts: Iterable[str]) -> list[str]:
    return [f"<p>{_escaped(text)}</p>" for text in texts]


def _escaped(text: str) -> str:
    return html.escape(plain(text))
