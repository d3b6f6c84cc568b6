"""The table of `history`: the findings in order of step, and a line for each checkpoint."""

from itertools import groupby

from kfac_cli.report.content import Report, Row
from kfac_cli.report.terminal import STYLES, Page
from kfac_cli.text import count, some

# Past these, findings are only counted, and like checkpoints share a line.
FINDINGS, LINES = 6, 24


def write_story(page: Page, report: Report) -> None:
    groups = [list(g) for _, g in groupby(report.findings, lambda f: (f.step, f.severity, f.rule))]
    # Warnings must not crowd out the cause.
    shown = sorted(range(len(groups)), key=lambda i: groups[i][0].severity)[:FINDINGS]
    for first, *rest in (groups[i] for i in sorted(shown)):
        page.line()
        where = f" in {first.layer or first.name}" if first.name else ""
        page.line(
            (first.severity, STYLES[first.severity]),
            " ",
            (first.rule, "bold"),
            f"{where} at step {first.step}:",
        )
        page.paragraph(f"{first.evidence}.", indent="  ")
        if rest:
            page.paragraph(f"also {some((f.layer or f.name for f in rest), 4)}", indent="  ")
        page.paragraph(first.advice, "dim", indent="  ")
    if hidden := sum(len(group) for i, group in enumerate(groups) if i not in shown):
        page.line()
        page.paragraph(
            f"{count(hidden, 'later finding')} not shown. JSON and the HTML page have all."
        )


def checkpoint_lines(rows: list[Row]) -> list[Row]:
    """`rows`, with each long stretch of like ones as its first, a count and its last."""
    if len(rows) <= LINES:
        return rows
    lines = []
    for _, stretch in groupby(rows, lambda row: (row["status"], row["rules"])):
        first, *rest = stretch
        between = first | {"source": f"({len(rest) - 1} more)", "step": None}
        lines += [first, between, rest[-1]] if len(rest) > 2 else [first, *rest]
    if len(lines) <= 2 * LINES:
        return lines
    # The first error is the line that must stay.
    at = next((i for i, row in enumerate(lines) if row["status"] == "error"), 0)
    gap = dict.fromkeys(rows[0]) | {"source": "...", "status": ""}
    start = max(0, at - LINES // 2)
    return (
        [gap] * bool(start)
        + lines[start : start + LINES]
        + [gap, rows[-1]] * (start + LINES < len(lines))
    )
