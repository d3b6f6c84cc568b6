"""`check`: runs the rules on every array, factor and layer of some sources."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from kfac_cli.choices import DampingMode
from kfac_cli.commands.analysis import analysis_job, own_damping, succeeded
from kfac_cli.commands.selection import Factor, Found, Selection, find_factors, open_sources
from kfac_cli.core.conditioning import Analysis
from kfac_cli.core.damping import FORMULAS
from kfac_cli.core.profile import WEIGHT_ASYMMETRY
from kfac_cli.core.survey import bad_values
from kfac_cli.io.contents import NotNumbers, Unreadable
from kfac_cli.report import Column, Finding, Report
from kfac_cli.rules import apply_rules
from kfac_cli.rules.cases import ArrayCase, Case, FactorCase, LayerCase, StackCase
from kfac_cli.rules.config import Config
from kfac_cli.rules.settings import Settings
from kfac_cli.text import count, natural, some
from kfac_cli.workers import Job, Workers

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
    found = find_factors(sources, selection, report)
    for source in sources:
        if not source.subjects:
            report.errors.append(str(Selection().nothing_matched([source], "factor")))

    arrays, quiet = _array_cases(found, config, workers, report)
    if not found.factors and not arrays and not report.errors:
        raise selection.nothing_matched(sources, "array")
    if not found.factors and not report.errors:
        report.warnings.append("there are no factors here, so only NaN and Inf were looked for.")
    cases = [*arrays, *_factor_cases(found, config, workers, report)]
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
    report.gate_failed = any(f.severity == "error" or config.strict for f in report.findings)
    _state_damping(cases, report)
    if idle := config.unused([case.name for case in cases]):
        report.warnings.append(f"{config.path}: no array matches the override for {some(idle)}.")
    _summarise(cases, report)
    return report


def _array_cases(
    found: Found, config: Config, workers: Workers, report: Report
) -> tuple[list[ArrayCase], set[tuple[str, str]]]:
    """The arrays that are not factors, and the keys of those that get a row only if they fail."""
    subjects = []
    for source, entry in found.others:
        if not isinstance(entry.array, Unreadable):
            subjects.append((source, entry))
        elif entry.beside and not isinstance(entry.array, NotNumbers):
            report.warnings.append(f"not checked: {entry.array.error()}")
        elif not isinstance(entry.array, NotNumbers):
            report.errors.append(str(entry.array.error()))
    jobs = [Job(partial(bad_values, entry.array), entry.array.label) for _, entry in subjects]
    cases = [
        ArrayCase(source.text, entry.name, config.settings([entry.name]), entry.array.dtype, bad)
        for (source, entry), bad in succeeded(subjects, workers.each(jobs, "Reading"), report)
    ]
    return cases, {(source.text, entry.name) for source, entry in subjects if entry.beside}


def _factor_cases(found: Found, config: Config, workers: Workers, report: Report) -> list[Case]:
    layer_of = {side.key: pair.name for pair in found.layers for side in (pair.a, pair.g)}
    settings = {
        f.key: _settings(config, f, [f.name, f.entry.name, layer_of.get(f.key, f.name)])
        for f in found.factors
    }
    jobs = [
        analysis_job(
            f,
            _sure_damping(settings[f.key], f.key in layer_of),
            settings[f.key].precision,
            skip_weight=not f.trusted,
        )
        for f in found.factors
    ]
    analysed = list(succeeded(found.factors, workers.each(jobs), report))
    stacks = defaultdict[tuple[str, str], list[tuple[Factor, Analysis]]](list)
    for factor, analysis in analysed:
        stacks[factor.source.text, factor.entry.name].append((factor, analysis))

    cases: dict[tuple[str, str], FactorCase] = {}
    wholes: list[Case] = []
    for (source, name), members in stacks.items():
        profiles, first = [analysis.profile for _, analysis in members], members[0][0]
        # A few small members of a stack of weights are nearly symmetric by chance.
        skew = math.hypot(*(p.asymmetry * p.frobenius for p in profiles))
        weights = skew > WEIGHT_ASYMMETRY * math.hypot(*(p.frobenius for p in profiles))
        for factor, analysis in members:
            weight = not factor.trusted and (
                weights or analysis.profile.asymmetry > WEIGHT_ASYMMETRY
            )
            weight = weight or factor.array.shape[0] != factor.array.shape[1]
            cases[factor.key] = FactorCase(
                *factor.key, settings[factor.key], analysis, weight, factor.stacked
            )
        if first.stacked and len(members) == first.entry.array.shape[0]:
            whole = [cases[factor.key] for factor, _ in members]
            wholes.append(StackCase(source, name, _settings(config, first, [name]), whole))
    for name, a, g in found.layers:
        sides = [cases[x.key] for x in (a, g) if x.key in cases]
        if len(sides) == 2 and all(side.analysis.eigenvalues is not None for side in sides):
            names = [name, a.name, g.name, a.entry.name, g.entry.name]
            layer = LayerCase(a.source.text, name, _settings(config, a, names), *sides)
            for side in sides:
                side.judged_as_layer = layer.settings.damping_mode is not DampingMode.FACTOR
            wholes.append(layer)
    return [*cases.values(), *wholes]


def _settings(config: Config, factor: Factor, names: list[str]) -> Settings:
    """Flags, then the config, then what the dump records."""
    settings, layout = config.settings(names), factor.entry.layout
    if settings.damping is None and layout:
        settings = settings._replace(damping=layout.damping)
    # With no damping, a library's way of adding one says nothing about how to judge.
    default = DampingMode.FACTOR if settings.damping is None else factor.mode
    return settings._replace(damping_mode=settings.damping_mode or default)


def _sure_damping(settings: Settings, in_layer: bool) -> float:
    mode = settings.damping_mode if in_layer else None
    return own_damping(settings.damping, mode or DampingMode.FACTOR)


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
        report.summary.append(f"With --damping {max(suggested):g}, all of these can be inverted.")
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
