"""The gate of `condition`: which rows fail `max_condition`, and the verdict on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kfac_cli.measuring.enough import Under, enough_damping
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.spectra.measurements import Status
from kfac_cli.options.damping import as_option
from kfac_cli.report.content import Finding, Row
from kfac_cli.report.result import Result
from kfac_cli.spelling import option
from kfac_cli.text import count, some

ADVICE = "`kfac check` gives the likely cause."
# These fail whatever their condition number is, and their findings are named after them.
UNSOUND = Status.NON_FINITE, Status.INDEFINITE


class Conditioned(NamedTuple):
    """The row of a factor or a layer, and its conditioning under any other damping."""

    row: Row
    under: Under

    def fails(self, limit: float) -> bool:
        """Return whether it is non-finite, indefinite, or above `limit`."""
        return self.row["status"] in UNSOUND or not self.row["condition"] <= limit


def with_verdict(
    result: Result, subjects: Sequence[Conditioned], limit: float, relative: bool
) -> Result:
    """Return `result` with the gate's findings and closing lines.

    `subjects` are all that is held to `limit`, which may be more than the table's rows.
    `relative` is the kind of the damping that was given, and so of the one to advise.
    """
    findings = [_finding(subject, limit, relative) for subject in subjects if subject.fails(limit)]
    gate = option("max_condition", limit)
    closing = []
    if findings:
        names = some(finding.name for finding in findings)
        closing += _one_damping_for_all(findings, relative)
        closing.append(f"{gate} fails for {len(findings)} of {len(subjects)}: {names}.")
    elif not result.errors:
        closing.append(f"{gate} holds for {count(len(result.rows), 'row')}.")
    return replace(result, findings=findings, closing=closing, gate_failed=bool(findings))


def _finding(subject: Conditioned, limit: float, relative: bool) -> Finding:
    """Return the error for a subject that fails, with the damping that meets `limit`."""
    row = subject.row
    key = row["source"], row["name"]
    if row["status"] in UNSOUND:
        rule = str(row["status"])
        return Finding(rule, "error", *key, f"it is {rule}", ADVICE, (key,), layer=row["layer"])
    evidence = f"condition {row['condition']:.4g} is above {limit:g}"
    enough = enough_damping(subject.under, limit, relative)
    if enough.advised:
        evidence += f"; {as_option(enough.advised)} meets the limit"
    return Finding(
        "max-condition",
        "error",
        *key,
        evidence,
        ADVICE,
        (key,),
        damping=enough.damping,
        relative_damping=enough.relative_damping,
        layer=row["layer"],
    )


def _one_damping_for_all(findings: Sequence[Finding], relative: bool) -> list[str]:
    """Return a line with the greatest damping that `findings` advise, if any of them does."""
    advised = [finding.relative_damping if relative else finding.damping for finding in findings]
    amounts = [amount for amount in advised if amount is not None]
    if not amounts:
        return []
    enough = as_option(Damping(max(amounts), relative))
    if len(amounts) == len(findings):
        return [f"With {enough}, every row meets the limit."]
    return [f"With {enough}, {len(amounts)} of the {len(findings)} that fail meet the limit."]
