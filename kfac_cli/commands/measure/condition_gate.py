"""The gate of `condition`: which rows fail `max_condition`, and the verdict on them."""

from collections.abc import Sequence
from dataclasses import replace

from kfac_cli.numerics.spectra.measurements import Status
from kfac_cli.report.content import Finding, Row
from kfac_cli.report.result import Result
from kfac_cli.spelling import option
from kfac_cli.text import count, some

ADVICE = "`kfac check` gives the likely cause."


def failures(rows: Sequence[Row], limit: float) -> list[Finding]:
    """Return an error for each row that is non-finite, indefinite, or above `limit`."""
    findings = []
    for row in rows:
        if row["status"] in (Status.NON_FINITE, Status.INDEFINITE):
            rule = str(row["status"])
            evidence = f"it is {row['status']}"
        elif row["condition"] <= limit:
            continue
        else:
            rule = "max-condition"
            evidence = f"condition {row['condition']:.4g} is above {limit:g}"
        key = row["source"], row["name"]
        findings.append(Finding(rule, "error", *key, evidence, ADVICE, (key,), layer=row["layer"]))
    return findings


def with_verdict(result: Result, unshown: Sequence[Row], limit: float) -> Result:
    """Return `result` with the gate's findings and closing line.

    `unshown` are rows that are held to `limit` too, but are not in the table.
    """
    rows = [*result.rows, *unshown]
    findings = failures(rows, limit)
    gate = option("max_condition", limit)
    closing = []
    if findings:
        names = some(finding.name for finding in findings)
        closing.append(f"{gate} fails for {len(findings)} of {len(rows)}: {names}.")
    elif not result.errors:
        closing.append(f"{gate} holds for {count(len(result.rows), 'row')}.")
    return replace(result, findings=findings, closing=closing, gate_failed=bool(findings))
