"""`check`: runs the rules on every array, factor and layer of some sources."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kfac_cli.commands.check_cases import array_cases, factor_cases
from kfac_cli.commands.selection import (
    Selection,
    find_factors,
    note_passed_over,
    open_sources,
)
from kfac_cli.core.damping import FORMULAS
from kfac_cli.report import Column, Finding, Report
from kfac_cli.rules import apply_rules
from kfac_cli.rules.cases import ArrayCase, Case, FactorCase, LayerCase
from kfac_cli.rules.config import Config
from kfac_cli.text import count, natural, some
from kfac_cli.workers import Workers

COLUMNS = (
    Column("source", "source"),
    Column("name", "name"),
    Column("status", "status"),
    Column("rules", "rules"),
)


def check(texts: Sequence[str], config: Config, selection: Selection, workers: Workers) -> Report:
    base = config.settings([])
    report = Report("check", COLUMNS, verdicts=True, strict=config.strict)
    report.parameters = base._asdict() | {"strict": config.strict, "config": config.path}
    sources = open_sources(texts, selection.raw, report)
    found = find_factors(sources, selection, report, by_layer=True)
    for source in sources:
        if not source.subjects:
            report.errors.append(str(Selection().nothing_matched([source], "factor")))

    arrays, quiet = array_cases(found, config, workers, report)
    if not found.factors and not arrays and not report.errors:
        raise selection.nothing_matched(sources, "array")
    for source in sources:
        names = [case.name for case in arrays if case.source == source.text]
        note_passed_over(report, source, names, "not factors, so only searched for NaN and Inf")
    if not found.factors and not report.errors:
        report.gate_failed = config.strict
        report.warnings.append("there are no factors here, so only NaN and Inf were looked for.")
    cases = [*arrays, *factor_cases(found, config, workers, report)]
    report.findings = apply_rules(cases)

    against = defaultdict[tuple[str, str], list[Finding]](list)
    for finding in report.findings:
        for key in finding.arrays:
            against[key].append(finding)
    order = {source.text: i for i, source in enumerate(sources)}
    rows = [(case.source, case.name) for case in cases if isinstance(case, ArrayCase | FactorCase)]
    for key in sorted(rows, key=lambda key: (order[key[0]], natural(key[1]))):
        if findings := against[key]:
            status, rules = findings[0].severity, " ".join(dict.fromkeys(f.rule for f in findings))
            report.rows.append({"source": key[0], "name": key[1], "status": status, "rules": rules})
        elif key not in quiet:
            report.rows.append({"source": key[0], "name": key[1], "status": "ok", "rules": None})
    report.gate_failed |= any(f.severity == "error" or config.strict for f in report.findings)
    _state_damping(cases, report)
    stacked = [pair.name.rpartition("/")[0] for pair in found.layers if pair.a.stacked]
    if idle := config.unused([*(case.name for case in cases), *stacked]):
        report.warnings.append(f"{config.path}: no array matches the override for {some(idle)}.")
    _summarise(cases, report)
    return report


def _state_damping(cases: Sequence[Case], report: Report) -> None:
    factors = [case for case in cases if isinstance(case, FactorCase) and not case.weight]
    used = Counter((case.settings.damping, case.settings.mode) for case in factors)
    if len(used) == 1:
        damping, mode = next(iter(used))
        report.parameters |= {"damping": damping, "damping_mode": mode}
    for (damping, mode), number in used.items():
        which = f" for {count(number, 'factor')}" if len(used) > 1 else ""
        report.heading.append(
            f"no damping is known{which}; give --damping to judge what the optimiser inverts"
            if damping is None
            else f"damping {damping:g} in {mode} mode{which}: {FORMULAS[mode]}"
        )


def _summarise(cases: Sequence[Case], report: Report) -> None:
    if suggested := [
        f.damping for f in report.findings if f.damping and f.rule == "not-invertible"
    ]:
        report.summary.append(f"With --damping {max(suggested):g}, not-invertible is gone.")
    factors = sum(isinstance(case, FactorCase) and not case.weight for case in cases)
    others = sum(isinstance(case, ArrayCase | FactorCase) for case in cases) - factors
    layers = sum(isinstance(case, LayerCase) for case in cases)
    scope = count(factors, "factor") + (f", {count(layers, 'layer')}" if layers else "")
    scope += f", {count(others, 'other array')}" if others else ""
    severities = Counter(finding.severity for finding in report.findings)
    tally = f"{count(severities['error'], 'error')}, {count(severities['warning'], 'warning')}"
    verdict = "Incomplete" if report.errors else "Failed" if report.gate_failed else "Passed"
    strict = " (--strict)" if report.strict and severities["warning"] else ""
    report.summary.append(f"{verdict}{strict}: {tally}. Checked {scope}.")
