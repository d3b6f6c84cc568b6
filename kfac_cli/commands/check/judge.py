"""Applies the rules of `check` to its cases."""

from collections.abc import Sequence
from typing import Any

from kfac_cli.commands.check import rules
from kfac_cli.commands.check.rule import CheckRule, SpectrumHit
from kfac_cli.commands.check.subjects import Case
from kfac_cli.report.content import Finding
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
        name=case.name,
        evidence=hit.evidence,
        advice=rule.advice(hit),
        arrays=tuple(case.row_keys),
        damping=numbers.damping,
        relative_damping=numbers.relative_damping,
        layer=case.model_name,
        rank=numbers.rank,
    )
