"""`check`: runs the rules on every array, factor and layer of some sources."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from kfac_cli.commands.check.chart import check_chart
from kfac_cli.commands.check.derived import (
    corrected_cases,
    derived_cases,
    missing_cases,
    under_ekfac,
)
from kfac_cli.commands.check.factors import array_cases, factor_cases
from kfac_cli.commands.check.judge import apply_rules
from kfac_cli.commands.check.options import CheckOptions
from kfac_cli.commands.check.subjects import (
    ArrayCase,
    Case,
    CorrectedCase,
    DerivedCase,
    FactorCase,
    LayerCase,
    MissingCase,
    inverted,
)
from kfac_cli.commands.gates import require_known_rules
from kfac_cli.globs import unmatched
from kfac_cli.measuring.curvature import (
    FORMULA,
    FORMULAS,
    on_relative,
    require_compatible,
    unavailable,
)
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.options.config import Config
from kfac_cli.options.damping import as_option, as_parameters, worded
from kfac_cli.output.page import page_file
from kfac_cli.report.content import Column, Finding, Row
from kfac_cli.report.remarks import Message, troubled
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.factors import find_factors
from kfac_cli.sources.opening import Source, Sources, spread
from kfac_cli.sources.selection import Selection, selectable
from kfac_cli.sources.skipped import left_out
from kfac_cli.spelling import option
from kfac_cli.text import count, natural, some

COLUMNS = (
    Column("source", "source"),
    Column("name", "name"),
    Column("status", "status"),
    Column("rules", "rules"),
    Column("layer", "layer"),
    Column("condition", "condition"),
)


def check(
    sources: Sequence[Source], options: CheckOptions, config: Config, runtime: Runtime
) -> Result:
    """Name the sick layers, the likely cause and the fix."""
    config = config.under(options)
    options = config.fill(options)
    require_known_rules(config)
    selection = Selection(options.select, options.exclude, options.raw)
    names, html, kind = options.names, options.html, options.curvature
    page = page_file(html, options.force, [*spread(sources), config.path, names])
    workers = Workers(options.jobs, options.scheduler, runtime)
    strict, allow_empty = bool(options.strict), options.allow_empty
    require_compatible(kind, options.damping_mode)
    with Sources(selection.raw, config, names) as opened:
        snapshots, remarks = opened.many(sources)
        found = find_factors(snapshots, selection, by_layer=True)
        remarks += [*found.remarks, *unavailable(found, kind)]
        remarks += on_relative(snapshots, config.settings([]).damping)
        remarks += [Selection().nothing_matched([s], "factor") for s in snapshots if not s.subjects]
        missing = [*missing_cases(snapshots, selection, config)]
        arrays, said = array_cases(snapshots, selection, config, workers)
        if not (found.factors or found.derived or arrays or missing) and not troubled(
            remarks + said
        ):
            raise selection.nothing_matched(snapshots, "array")
        ekfac = under_ekfac(found, config, kind)
        factors, more = factor_cases(found, config, ekfac, workers, exact=html is not None)
        derived, notes = derived_cases(found, factors, config, workers)
        layers, errors = corrected_cases(ekfac, found, [*factors, *derived], workers)
    cases: list[Case] = [*missing, *arrays, *factors, *derived, *layers]
    remarks += said + more + notes + errors
    findings = apply_rules(cases)
    rows = _rows(cases, findings, snapshots)
    listed = {(row["source"], row["name"]) for row in rows}
    shown = {e for s in snapshots for e in (*s.arrays, *s.auxiliary) if e.key in listed}
    shown |= {entry for s in snapshots for block in s.layers for entry in block.covariances}
    why = "it is no part of the curvature, so it was only searched for NaN and Inf."
    remarks += left_out(snapshots, selection, shown, why)
    judged = len(derived) + sum(isinstance(x, FactorCase) and not x.weight for x in cases)
    has_errors = troubled(remarks) or any(f.severity == "error" for f in findings)
    if not (judged or has_errors or allow_empty):
        remarks.append(Message("error", _nothing_to_judge(snapshots)))
    if config.overrides:
        held = list(selectable(snapshots, by_layer=True))
        remarks += config.warn_of_overrides(unmatched(config.override_globs, held))
    used, heading = _dampings(cases)
    result = Result(
        "check",
        COLUMNS,
        config.settings([])._asdict()
        | as_parameters(config.settings([]).damping)
        | {"curvature": "ekfac" if ekfac else "kfac", "strict": strict, "config": config.path}
        | used,
        rows,
        remarks,
        heading,
        findings=findings,
        verdicts=True,
        files={snapshot.source: snapshot.address.path for snapshot in snapshots},
        strict=strict,
        gate_failed=any(f.severity == "error" or strict for f in findings),
    )
    result = replace(result, closing=_closing(cases, result, judged))
    if page:
        result = page.save(replace(result, chart=check_chart(cases, rows, findings)))
    return result.delivered()


def _nothing_to_judge(snapshots: Sequence[Snapshot]) -> str:
    sources = some(snapshot.source for snapshot in snapshots)
    return (
        f"there is no factor to judge in {sources}, so it cannot pass. To search it for NaN and "
        f"Inf alone, give {option('allow_empty', True)}."
    )


def _rows(cases: Sequence[Case], findings: list[Finding], snapshots: list[Snapshot]) -> list[Row]:
    against = defaultdict[tuple[str, str], list[Finding]](list)
    for finding in findings:
        for key in finding.arrays:
            against[key].append(finding)
    conditions = _conditions(cases)
    order, rows = {snapshot.source: i for i, snapshot in enumerate(snapshots)}, []
    for case in sorted(cases, key=lambda case: (order[case.source], natural(case.name))):
        hits = against[case.source, case.name]
        if (
            isinstance(case, FactorCase | DerivedCase)
            or (hits and isinstance(case, MissingCase))
            or (isinstance(case, ArrayCase) and (hits or not case.quiet))
        ):
            status, rules = hits[0].severity if hits else "ok", dict.fromkeys(f.rule for f in hits)
            row = {"source": case.source, "name": case.name, "status": status}
            more = {"layer": case.layer, "condition": conditions.get((case.source, case.name))}
            rows.append(row | {"rules": " ".join(rules) or None} | more)
    return rows


def _conditions(cases: Sequence[Case]) -> dict[tuple[str, str], float | None]:
    """Of what each array is inverted as, where a damping or a limit made that matter."""
    found, factors = dict[tuple[str, str], float | None](), dict[tuple[str, str], float | None]()
    for case in cases:
        needed = case.settings.damping is not None or case.settings.max_condition
        subject = case if isinstance(case, FactorCase) else inverted(case)
        if needed and subject and not (isinstance(case, FactorCase) and case.weight):
            condition = subject.damped.condition
            known = None if any(side.measured.inner for side in subject.sides) else condition
            # A layer comes after its factors, and takes their place.
            if inverted(case) or math.isnan(condition):
                found |= {(x.source, x.name): known for x in case.parts}
            else:
                found.setdefault((case.source, case.name), known)
    for block in {
        case.block: None for case in cases if isinstance(case, DerivedCase) and case.block
    }:
        for part in block.axes:
            whose = next(
                (x for x in (part.covariance, block.corrected) if x and x.key in found), None
            )
            factors |= {x.key: found[whose.key] for x in part.derived if whose}
    return factors | found


def _dampings(cases: Sequence[Case]) -> tuple[Row, list[str]]:
    """The damping as parameters, where all factors share one, and as lines for the heading."""
    factors = [case for case in cases if isinstance(case, FactorCase) and not case.weight]
    ekfac = [x for x in cases if isinstance(x, CorrectedCase)]
    replaced = {(x.source, x.name) for layer in ekfac for x in layer.members}
    judged: list[Case] = [*(x for x in factors if (x.source, x.name) not in replaced), *ekfac]
    groups = defaultdict[tuple[str, str], list[Damping]](list)
    for case in judged:
        damping, mode = case.settings.damping, case.settings.mode
        how = f"in {mode} mode", FORMULAS[mode]
        how = ("under EK-FAC", FORMULA) if isinstance(case, CorrectedCase) else how
        groups[("", "") if damping is None else how].append(damping or NO_DAMPING)
    lines = []
    for (manner, formula), dampings in groups.items():
        which = f" for {count(len(dampings), 'layer' if formula == FORMULA else 'factor')}" * (
            len(groups) > 1
        )
        amounts = some(dict.fromkeys(map(worded, sorted(dampings, key=lambda x: x.amount))), 3)
        if manner:
            lines.append(f"damping {amounts} {manner}{which}: {formula}")
        elif not all(case.in_optimiser for case in judged):
            lines.append(
                f"no damping is known{which}; give {option('damping')} to judge what the "
                "optimiser inverts"
            )
    used = {(x.settings.damping, x.settings.mode) for x in judged}
    if len(used) != 1:
        return {}, lines
    damping, mode = used.pop()
    return {**as_parameters(damping), "damping_mode": mode}, lines


def _one_damping_for_all(cases: Sequence[Case], findings: list[Finding]) -> Damping | None:
    """Return a damping that mends every `not-invertible`, and at which nothing else fails.

    An option replaces every layer's damping, so it must be of their kind, and no lower than any.
    """
    failing = [finding for finding in findings if finding.rule == "not-invertible"]
    judged = (case for case in cases if not (isinstance(case, FactorCase) and case.weight))
    in_use = [case.settings.damping for case in judged if inverted(case)]
    if not failing or None in in_use:
        return None
    kinds = {damping.relative for damping in in_use if damping is not None}
    advised = [f.relative_damping if True in kinds else f.damping for f in failing]
    if len(kinds) > 1 or None in advised:
        return None
    enough = max(filter(None, [*advised, *(x.amount for x in in_use if x)]))
    return Damping(enough, True in kinds)


def _closing(cases: Sequence[Case], result: Result, judged: int) -> list[str]:
    lines = []
    if enough := _one_damping_for_all(cases, result.findings):
        lines.append(f"With {as_option(enough)}, not-invertible is gone.")
    derived = sum(isinstance(case, DerivedCase) for case in cases)
    others = sum(isinstance(x, ArrayCase | FactorCase | DerivedCase) for x in cases) - judged
    layers = sum(isinstance(case, LayerCase | CorrectedCase) for case in cases)
    counts = {
        "factor": judged - derived,
        "derived array": derived,
        "layer": layers,
        "other array": others,
    }
    scope = ", ".join(count(number, noun) for noun, number in counts.items() if number)
    severities = Counter(finding.severity for finding in result.findings)
    tally = f"{count(severities['error'], 'error')}, {count(severities['warning'], 'warning')}"
    verdict = "Incomplete" if result.errors else "Failed" if result.gate_failed else "Passed"
    strict = f" ({option('strict', True)})" if result.strict and severities["warning"] else ""
    if not judged:
        outcome = f"{verdict}{strict}: {tally}. " if result.gate_failed else ""
        searched = f" {count(others, 'array')} searched for NaN and Inf." if others else ""
        return [f"{outcome}Nothing was checked: there is no factor to judge.{searched}"]
    return [*lines, f"{verdict}{strict}: {tally}. Checked {scope}."]
