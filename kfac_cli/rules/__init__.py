"""The rules of `check`. A new rule is a subclass of `Rule`, listed in `RULES`."""

from collections.abc import Sequence

from kfac_cli.model.result import Finding
from kfac_cli.rules.cases import Case, FactorCase, Rule
from kfac_cli.rules.curvature import Flat, Indefinite, MaxCondition, NotInvertible, Singular
from kfac_cli.rules.values import Asymmetric, LowPrecision, NonFinite, Zero

RULES: Sequence[Rule] = (
    NonFinite(),
    Asymmetric(),
    Indefinite(),
    Zero(),
    NotInvertible(),
    MaxCondition(),
    Singular(),
    LowPrecision(),
    Flat(),
)


def apply_rules(cases: Sequence[Case]) -> list[Finding]:
    """The findings, worst first."""
    findings = []
    for rule in RULES:
        for case in cases:
            weight = isinstance(case, FactorCase) and case.weight
            if rule.name in case.settings.ignore or (weight and not rule.sees_weights):
                continue
            if hit := rule.test(case):
                findings.append(
                    Finding(
                        rule=rule.name,
                        severity=hit.severity or rule.severity,
                        source=case.source,
                        name=case.name,
                        evidence=hit.evidence,
                        advice=f"{hit.cause} {hit.remedy or rule.remedy}",
                        arrays=tuple((part.source, part.name) for part in case.parts),
                        damping=hit.damping,
                    )
                )
    return sorted(findings, key=lambda finding: finding.severity != "error")
