"""The rules of `check`. A new rule is a subclass of `Rule`, listed in `RULES`."""

from collections.abc import Sequence

from kfac_cli.commands.check.rules.derived import (
    NotOrthogonal,
    WrongBasis,
    WrongEigenvalues,
    WrongInverse,
)
from kfac_cli.commands.check.rules.eigenvalues import (
    DampingInNoise,
    Flat,
    Indefinite,
    MaxCondition,
    NotInvertible,
    Singular,
)
from kfac_cli.commands.check.rules.values import Asymmetric, LowPrecision, Missing, NonFinite, Zero
from kfac_cli.commands.check.subjects import Case, FactorCase, Rule
from kfac_cli.report.content import Finding

# Causes come before what follows from them.
RULES: Sequence[Rule] = (
    NonFinite(),
    Missing(),
    Asymmetric(),
    Indefinite(),
    Zero(),
    NotOrthogonal(),
    WrongBasis(),
    WrongEigenvalues(),
    WrongInverse(),
    NotInvertible(),
    MaxCondition(),
    DampingInNoise(),
    Singular(),
    LowPrecision(),
    Flat(),
)
# Each of these can only come nearer to firing as a spectrum widens, or else as it narrows. So one
# that fires at neither of two bounds on the spectrum fires nowhere between them.
ON_EIGENVALUES = [rule for rule in RULES if type(rule).__module__ == Flat.__module__]
HISTORY_RULES = "non-finite", "restarted", "blow-up", "frozen", "no-gradient", "stale"


def apply_rules(cases: Sequence[Case], rules: Sequence[Rule] = RULES) -> list[Finding]:
    """The findings, worst first."""
    findings = []
    for rule in rules:
        open_to_it = (
            case
            for case in cases
            if rule.name not in case.settings.ignore
            and (rule.sees_weights or not (isinstance(case, FactorCase) and case.weight))
        )
        hits = [(case, hit) for case in open_to_it if (hit := rule.test(case))]
        findings += [
            Finding(
                rule=rule.name,
                severity=hit.severity or rule.severity,
                source=case.source,
                name=case.name,
                evidence=hit.evidence,
                advice=f"{hit.cause} {hit.remedy or rule.remedy}".strip(),
                arrays=tuple((part.source, part.name) for part in case.parts),
                damping=hit.damping,
                relative_damping=hit.relative_damping,
                layer=case.layer,
                rank=hit.rank,
            )
            for case, hit in sorted(hits, key=lambda found: -found[1].gravity)
        ]
    return sorted(findings, key=lambda finding: finding.severity != "error")
