"""What the report of `check` says about the dampings that it judged with, and advises."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.commands.check.subjects import Case, CorrectedCase, DampedCase, FactorCase
from kfac_cli.measuring.curvature import FORMULA, FORMULAS
from kfac_cli.model.damping import Damping
from kfac_cli.options.damping import as_parameters, worded
from kfac_cli.report.content import Finding, Row
from kfac_cli.spelling import option
from kfac_cli.text import count, some


class Manner(NamedTuple):
    """One way in which a damping is added."""

    words: str
    formula: str
    noun: str = "factor"  # what it is added to


def shared_damping(cases: Sequence[Case]) -> Row:
    """Return the damping and its mode as parameters, if all the curvature has the same."""
    used = {(case.settings.damping, case.settings.mode) for case in _damped_once(cases)}
    if len(used) != 1:
        return {}
    damping, mode = used.pop()
    return {**as_parameters(damping), "damping_mode": mode}


def damping_lines(cases: Sequence[Case]) -> list[str]:
    """Return a line of the heading for each manner of damping, and for none."""
    judged = _damped_once(cases)
    groups: defaultdict[Manner | None, list[Damping | None]] = defaultdict(list)
    for case in judged:
        groups[_manner(case)].append(case.settings.damping)
    lines = []
    for manner, dampings in groups.items():
        which = ""
        if len(groups) > 1:
            which = f" for {count(len(dampings), manner.noun if manner else 'factor')}"
        if manner:
            known = sorted({x for x in dampings if x is not None}, key=lambda x: x.amount)
            amounts = some(dict.fromkeys(map(worded, known)), 3)
            lines.append(f"damping {amounts} {manner.words}{which}: {manner.formula}")
        elif not all(case.in_optimiser for case in judged):
            lines.append(
                f"no damping is known{which}; give {option('damping')} to judge what the "
                "optimiser inverts"
            )
    return lines


def _manner(case: Case) -> Manner | None:
    if case.settings.damping is None:
        return None
    if isinstance(case, CorrectedCase):
        return Manner("under EK-FAC", FORMULA, "layer")
    return Manner(f"in {case.settings.mode} mode", FORMULAS[case.settings.mode])


def _damped_once(cases: Sequence[Case]) -> list[Case]:
    """Return the factors, with each layer under EK-FAC in the place of its own two."""
    layers = [case for case in cases if isinstance(case, CorrectedCase)]
    replaced = {key for layer in layers for key in layer.row_keys}
    factors = [case for case in cases if isinstance(case, FactorCase) and case.key not in replaced]
    return [*factors, *layers]


def one_damping_for_all(
    cases: Sequence[Case], findings: Sequence[Finding], rule: str
) -> Damping | None:
    """Return a damping that mends every finding of `rule`, and at which nothing else fails.

    An option replaces every layer's damping, so it must be of their kind, and no lower than any.
    """
    failing = [finding for finding in findings if finding.rule == rule]
    inverted = [case for case in cases if isinstance(case, DampedCase) and case.is_inverted]
    in_use = [case.settings.damping for case in inverted if case.settings.damping is not None]
    kinds = {damping.relative for damping in in_use}
    if not failing or len(in_use) < len(inverted) or len(kinds) > 1:
        return None
    relative = kinds.pop()
    amounts = [damping.amount for damping in in_use]
    for finding in failing:
        advised = finding.relative_damping if relative else finding.damping
        if advised is None:
            return None
        amounts.append(advised)
    return Damping(max(amounts), relative)
