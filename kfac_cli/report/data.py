"""JSON, CSV, Markdown and `--field`: the formats that scripts read. Numbers keep every digit."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from kfac_cli.report.content import Finding, Report, Row
from kfac_cli.text import RUNNER_COMMAND, log_safe, plain

SCHEMA = 1
# The keys of a finding in the JSON.
FINDING_KEYS = (
    "rule",
    "severity",
    "source",
    "name",
    "message",
    "damping",
    "relative_damping",
    "layer",
    "rank",
    "step",
)
# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = "=", "+", "-", "@"
MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*\[\]|~$]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore at the edge of a word; inside one it is plain
    | :(?=[\w+-]+:)               # the start of an emoji's name
    """,
    re.VERBOSE,
)


def as_json(report: Report) -> str:
    """Return `document(report)` as JSON text."""
    text = json.dumps(document(report), indent=2, allow_nan=False)
    # A JSON reader gets the same string back, and a CI runner sees no command in it.
    return RUNNER_COMMAND.sub(r"\\u0023", text) + "\n"


def document(report: Report) -> dict[str, Any]:
    """Return the whole report in the types of strict JSON, with NaN and Inf as strings."""
    content = {
        "schema": SCHEMA,
        "command": report.command,
        "parameters": dict(report.parameters),
        "rows": report.rows,
        "findings": [_finding_row(finding) for finding in report.findings],
        "layouts": [layout._asdict() for layout in report.layouts],
        "skipped": report.skipped,
        "summary": report.summary,
        "errors": report.errors,
    }
    if report.run is not None:
        content |= report.run._asdict()
        content["changes"] = [change._asdict() for change in report.run.changes]
    return {key: _strict_json(value) for key, value in content.items()}


def _finding_row(finding: Finding) -> Row:
    return {key: getattr(finding, key) for key in FINDING_KEYS}


def _strict_json(value: Any) -> Any:
    """Return `value` with tuples as lists, and with choices, NaN and Inf as plain strings."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    is_non_finite = isinstance(value, float) and not math.isfinite(value)
    if is_non_finite or isinstance(value, str):
        return str(value)
    return value


def _cell(value: Any) -> str:
    """Return `value` as JSON spells it, but a string without quotes and safe to print."""
    value = _strict_json(value)
    return log_safe(plain(value)) if isinstance(value, str) else json.dumps(value)


def as_field(report: Report, key: str) -> str:
    """Return the column `key` alone, with a line for each row."""
    return "".join(f"{_cell(row[key])}\n" for row in report.rows)


def as_csv(report: Report) -> str:
    """Return the rows as CSV, under a line of their keys."""
    keys = [column.key for column in report.columns]
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(keys)
    for row in report.rows:
        writer.writerow([_csv_cell(row[key]) for key in keys])
    return stream.getvalue()


def _csv_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS):
        return f"'{_cell(value)}"
    return _cell(value)


def as_markdown(report: Report) -> str:
    """Return a Markdown table of the rows, and one of the findings if there are any."""
    text = _markdown_table([column.key for column in report.columns], report.rows)
    if report.findings:
        keys = ["severity", "rule", "source", "name", "message"]
        if report.run is not None:
            keys += ["step", "layer"]
        text += "\n" + _markdown_table(keys, map(_finding_row, report.findings))
    return text


def _markdown_table(keys: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [keys, ["---"] * len(keys)]
    for row in rows:
        lines.append([_markdown_cell(row[key]) for key in keys])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _markdown_cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return _cell(value)
    text = MARKDOWN_SYNTAX.sub(r"\\\g<0>", plain(value))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def skipped_lines(report: Report) -> list[str]:
    """Return `SOURCE:NAME: reason` for each thing that was skipped. A whole file has no name."""
    lines = []
    for skipped in report.skipped:
        address = ":".join(part for part in (skipped["source"], skipped["name"]) if part)
        lines.append(f"{address}: {skipped['reason']}")
    return lines
