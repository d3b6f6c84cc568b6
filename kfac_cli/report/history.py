"""The table of `history`: the findings in order of step, and a line for each checkpoint."""

import os
from itertools import groupby

from kfac_cli.report.content import Finding, Report, Row
from kfac_cli.report.grid import write_grid
from kfac_cli.report.terminal import STYLES, Page
from kfac_cli.text import count, some

# Past this many groups, findings are only counted.
MAX_GROUPS = 6
# Past this many checkpoints, which fill a terminal, like ones share a line.
MAX_LINES = 24
# The columns of the table with a row for each layer at each step.
LAYER_KEYS = "layer", "step", "trace", "weight_norm", "change", "status", "rules"


def write_history(page: Page, report: Report) -> None:
    """Write the findings of a run, then a table of its checkpoints or of their layers."""
    _write_findings(page, report.findings)
    if report.run and report.run.changes:
        page.line()
        page.paragraph(f"Settings changed: {some(map(str, report.run.changes), 4)}.")
    if report.parameters["layers"]:
        by_key = {column.key: column for column in report.columns}
        columns = [by_key[key] for key in LAYER_KEYS]
        rows = [row | {"layer": row["layer"] or row["name"]} for row in report.rows]
    else:
        columns = [column for column in report.columns if column.title]
        rows = _shortened([row | {"source": _file_name(row["source"])} for row in report.rows])
    columns = [column for column in columns if any(row[column.key] is not None for row in rows)]
    page.line()
    write_grid(page, columns, rows)


def _file_name(path: str) -> str:
    return os.path.basename(path.rstrip("/"))


def _write_findings(page: Page, findings: list[Finding]) -> None:
    """Write the first few groups of findings that share a step and a rule, and count the rest."""
    runs = groupby(findings, lambda finding: (finding.step, finding.severity, finding.rule))
    groups = [list(group) for _, group in runs]
    # Errors are chosen first, since warnings must not crowd out the cause.
    errors_first = sorted(range(len(groups)), key=lambda i: groups[i][0].severity != "error")
    for index in sorted(errors_first[:MAX_GROUPS]):
        _write_group(page, groups[index])
    hidden = sum(len(groups[index]) for index in errors_first[MAX_GROUPS:])
    if hidden:
        page.line()
        page.paragraph(
            f"{count(hidden, 'later finding')} not shown. JSON and the HTML page have all."
        )


def _write_group(page: Page, findings: list[Finding]) -> None:
    """Write the first of `findings` in full, and only name the layers of the rest."""
    first, *rest = findings
    where = f" in {first.layer or first.name}" if first.name else ""
    severity = first.severity, STYLES[first.severity]
    page.line()
    page.line(severity, " ", (first.rule, "bold"), f"{where} at step {first.step}:")
    page.paragraph(f"{first.evidence}.", indent="  ")
    if rest:
        layers = [finding.layer or finding.name for finding in rest]
        others = some(layers, 4) if all(layers) else f"{len(rest)} more of the kind"
        page.paragraph(f"also {others}", indent="  ")
    page.paragraph(first.advice, "dim", indent="  ")


def _shortened(rows: list[Row]) -> list[Row]:
    """Return the rows of a long run cut down to about a screen, and a short run's as they are."""
    if len(rows) <= MAX_LINES:
        return rows
    lines = _fold_stretches(rows)
    if len(lines) <= 2 * MAX_LINES:
        return lines
    return _around_first_error(lines)


def _fold_stretches(rows: list[Row]) -> list[Row]:
    """Return `rows` with each long stretch of like ones as its first, a count and its last."""
    lines = []
    for _, like_rows in groupby(rows, lambda row: (row["status"], row["rules"])):
        stretch = list(like_rows)
        between = len(stretch) - 2
        if between > 1:
            folded = stretch[0] | {"source": f"({between} more)", "step": None}
            stretch = [stretch[0], folded, stretch[-1]]
        lines += stretch
    return lines


def _around_first_error(lines: list[Row]) -> list[Row]:
    """Return the lines around the first error, and the last line, with dots for the others."""
    first_error = next((i for i, row in enumerate(lines) if row["status"] == "error"), 0)
    start = max(0, first_error - MAX_LINES // 2)
    stop = start + MAX_LINES
    dots = dict.fromkeys(lines[0]) | {"source": "...", "status": ""}
    shown = lines[start:stop]
    if start > 0:
        shown.insert(0, dots)
    if stop < len(lines):
        shown += [dots, lines[-1]]
    return shown
