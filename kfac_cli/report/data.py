"""JSON, CSV, Markdown and `--field`: the formats that scripts read. Numbers keep every digit."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from kfac_cli.report.content import Report
from kfac_cli.text import RUNNER_COMMAND, log_safe, plain

SCHEMA = 1


def as_json(report: Report) -> str:
    text = json.dumps(document(report), indent=2, allow_nan=False)
    # A JSON reader gets the same string back, and a CI runner sees no command in it.
    return RUNNER_COMMAND.sub(r"\\u0023", text) + "\n"


def document(report: Report) -> dict[str, Any]:
    findings = [
        {
            key: getattr(f, key)
            for key in (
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
        }
        for f in report.findings
    ]
    whole = {
        "schema": SCHEMA,
        "command": report.command,
        "parameters": dict(report.parameters),
        "rows": report.rows,
        "findings": findings,
        "layouts": [layout._asdict() for layout in report.layouts],
        "skipped": report.skipped,
        "summary": report.summary,
        "errors": report.errors,
    }
    if report.run is not None:
        whole |= report.run._asdict()
    return {key: _strict(value) for key, value in whole.items()}


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    spelt = isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if spelt else value


def _cell(value: Any) -> str:
    value = _strict(value)
    return log_safe(plain(value)) if isinstance(value, str) else json.dumps(value)


def as_field(report: Report, key: str) -> str:
    return "".join(f"{_cell(row[key])}\n" for row in report.rows)


def as_csv(report: Report) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(column.key for column in report.columns)
    writer.writerows([_csv_cell(row[c.key]) for c in report.columns] for row in report.rows)
    return out.getvalue()


def _csv_cell(value: Any) -> str:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{_cell(value)}"  # or a spreadsheet would run it as a formula
    return "" if value is None else _cell(value)


def as_markdown(report: Report) -> str:
    keys = [column.key for column in report.columns]
    text = _markdown_table(keys, ([row[key] for key in keys] for row in report.rows))
    if report.findings:
        keys = ["severity", "rule", "source", "name", "message"]
        keys += ["step", "layer"] if report.run is not None else []
        text += "\n" + _markdown_table(
            keys, ([getattr(f, k) for k in keys] for f in report.findings)
        )
    return text


def _markdown_table(keys: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [keys, ["---"] * len(keys), *([_markdown_cell(value) for value in row] for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _markdown_cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else _cell(value)
    # An underscore inside a word is plain text already, and most layer names have one.
    special = r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=[\w+-]+:)"
    text = re.sub(special, r"\\\g<0>", plain(value))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def skipped_lines(report: Report) -> list[str]:
    return [
        f"{':'.join(filter(None, [x['source'], x['name']]))}: {x['reason']}" for x in report.skipped
    ]
