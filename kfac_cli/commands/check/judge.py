"""Applies the rules of `check` to its cases."""

from collections.abc import Sequence
from typing import Any

from kfac_cli.commands.check import rules
from kfac_cli.commands.check.rule import ArrayHit, CheckRule, SpectrumHit
from kfac_cli.commands.check.subjects import Case
from kfac_cli.report.content import Finding, RowKey
from kfac_cli.rules.explained import defined_in
from kfac_cli.rules.rule import Hit

RULES: list[CheckRule[Any]] = defined_in(rules, CheckRule)  # type: ignore[type-abstract]


def apply_rules(cases: Sequence[Case], chosen: Sequence[CheckRule[Any]] = RULES) -> list[Finding]:
    """Return the findings: errors first, then by the rules' order, then the gravest first."""
    findings = []
    for rule in chosen:
        hits: list[tuple[Case, Hit]] = []
        for case in cases:
            if isinstance(case, rule.subject) and rule.name not in case.settings.ignore:
                hits += [(case, hit) for hit in rule.hits(case)]
        hits.sort(key=lambda found: -found[1].gravity)
        findings += [_finding(rule, case, hit) for case, hit in hits]
    return sorted(findings, key=lambda finding: finding.severity != "error")


def _finding(rule: CheckRule[Any], case: Case, hit: Hit) -> Finding:
    numbers = hit if isinstance(hit, SpectrumHit) else SpectrumHit("", "")
    return Finding(
        rule=rule.name,
        severity=hit.severity or rule.severity,
        source=case.source,
        name=hit.array.name if isinstance(hit, ArrayHit) else case.name,
        evidence=hit.evidence,
        advice=rule.advice(hit),
        arrays=tuple(_row_keys(case, hit)),
        damping=numbers.damping,
        relative_damping=numbers.relative_damping,
        layer=case.model_name,
        rank=numbers.rank,
    )


def _row_keys(case: Case, hit: Hit) -> list[RowKey]:
    """Return the rows that `hit` counts against. A stack of factors has a row for each member."""
    if not isinstance(hit, ArrayHit):
        return case.row_keys
    entry = hit.array
    if case.layer and entry in case.layer.covariances and entry.array.ndim > 2:
        return [entry.member(index).key for index in range(entry.array.shape[0])]
    return [entry.key]
