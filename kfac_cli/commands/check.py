"""`check`: runs the rules on every array, factor and layer of some sources."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from kfac_cli.commands.check_cases import array_cases, factor_cases
from kfac_cli.commands.keywords import checked_keywords
from kfac_cli.commands.selection import (
    Selection,
    find_factors,
)
from kfac_cli.commands.skipped import left_out
from kfac_cli.commands.sources import Source, Sources
from kfac_cli.core.spectra.damping import FORMULAS
from kfac_cli.model.result import Column, Finding, Result, Row, Said, troubled
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.rules import apply_rules
from kfac_cli.rules.cases import ArrayCase, Case, FactorCase, LayerCase
from kfac_cli.rules.config import Config, checked_settings, load_config
from kfac_cli.spelling import option
from kfac_cli.text import count, natural, some
from kfac_cli.workers import Workers

COLUMNS = (
    Column("source", "source"),
    Column("name", "name"),
    Column("status", "status"),
    Column("rules", "rules"),
)


@checked_keywords
def check(
    *sources: Source,
    damping: float | None = None,
    damping_mode: str | None = None,
    max_condition: float | None = None,
    strict: bool | None = None,
    ignore: Sequence[str] = (),
    config: str | os.PathLike[str] | Config | None = None,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    raw: bool = False,
    precision: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Result:
    """Name the sick layers, the likely cause and the fix.

    A keyword beats the file `config`, which beats what the dump itself records.
    """
    flags = checked_settings(damping, damping_mode, max_condition, precision, ignore=ignore)
    config = load_config(config)._replace(flags=flags)
    given: Row = {"select": select, "exclude": exclude, "raw": raw}
    selection = Selection(
        *(config.choose(key, value or None) or value for key, value in given.items())
    )
    workers = Workers(config.choose("jobs", jobs), config.choose("scheduler", scheduler))
    strict = bool(config.choose("strict", strict))
    with Sources(selection.raw) as opened:
        snapshots, remarks = opened.many(sources)
        found = find_factors(snapshots, selection, by_layer=True)
        remarks += found.remarks
        remarks += [Selection().nothing_matched([s], "factor") for s in snapshots if not s.subjects]
        arrays, said = array_cases(snapshots, selection, config, workers)
        if not found.factors and not arrays and not troubled(remarks + said):
            raise selection.nothing_matched(snapshots, "array")
        factors, more = factor_cases(found, config, workers)
    cases, remarks = [*arrays, *factors], remarks + said + more
    findings = apply_rules(cases)
    rows = _rows(cases, findings, snapshots)
    listed = {(row["source"], row["name"]) for row in rows}
    shown = {e for s in snapshots for e in (*s.arrays, *s.beside) if e.key in listed}
    shown |= {entry for s in snapshots for block in s.blocks for entry in block.covariances}
    why = "it is no part of the curvature, so it was only searched for NaN and Inf."
    remarks += left_out(snapshots, selection, shown, why)
    empty = not found.factors and not troubled(remarks)
    if empty:
        remarks.append(
            Said("warning", "there are no factors here, so only NaN and Inf were looked for.")
        )
    stacked = [name for pair in found.layers for name in pair.a.layer_names]
    if idle := config.unused([*(case.name for case in cases), *stacked]):
        remarks.append(
            Said("warning", f"{config.path}: no array matches the override for {some(idle)}.")
        )
    used, heading = _dampings(cases)
    result = Result(
        "check",
        COLUMNS,
        config.settings([])._asdict() | {"strict": strict, "config": config.path} | used,
        rows,
        remarks,
        heading,
        findings=findings,
        verdicts=True,
        judged=sum(isinstance(case, FactorCase) and not case.weight for case in cases),
        files={snapshot.source: snapshot.address.path for snapshot in snapshots},
        strict=strict,
        gate_failed=(empty and strict) or any(f.severity == "error" or strict for f in findings),
    )
    return replace(result, closing=_closing(cases, result)).delivered()


def _rows(cases: Sequence[Case], findings: list[Finding], snapshots: list[Snapshot]) -> list[Row]:
    against = defaultdict[tuple[str, str], list[Finding]](list)
    for finding in findings:
        for key in finding.arrays:
            against[key].append(finding)
    order, rows = {snapshot.source: i for i, snapshot in enumerate(snapshots)}, []
    for case in sorted(cases, key=lambda case: (order[case.source], natural(case.name))):
        hits = against[case.source, case.name]
        if isinstance(case, FactorCase) or (
            isinstance(case, ArrayCase) and (hits or not case.quiet)
        ):
            status, rules = hits[0].severity if hits else "ok", dict.fromkeys(f.rule for f in hits)
            row = {"source": case.source, "name": case.name, "status": status}
            rows.append(row | {"rules": " ".join(rules) or None})
    return rows


def _dampings(cases: Sequence[Case]) -> tuple[Row, list[str]]:
    """The damping as parameters, where all factors share one, and as lines for the heading."""
    factors = [case for case in cases if isinstance(case, FactorCase) and not case.weight]
    used, lines = Counter((case.settings.damping, case.settings.mode) for case in factors), []
    for (damping, mode), number in used.items():
        which = f" for {count(number, 'factor')}" if len(used) > 1 else ""
        lines.append(
            f"no damping is known{which}; give {option('damping')} to judge what the optimiser "
            "inverts"
            if damping is None
            else f"damping {damping:g} in {mode} mode{which}: {FORMULAS[mode]}"
        )
    return {"damping": damping, "damping_mode": mode} if len(used) == 1 else {}, lines


def _closing(cases: Sequence[Case], result: Result) -> list[str]:
    lines = []
    if suggested := [
        f.damping for f in result.findings if f.damping and f.rule == "not-invertible"
    ]:
        lines.append(f"With {option('damping', max(suggested))}, not-invertible is gone.")
    others = sum(isinstance(case, ArrayCase | FactorCase) for case in cases) - result.judged
    layers = sum(isinstance(case, LayerCase) for case in cases)
    scope = count(result.judged, "factor") + (f", {count(layers, 'layer')}" if layers else "")
    scope += f", {count(others, 'other array')}" if others else ""
    severities = Counter(finding.severity for finding in result.findings)
    tally = f"{count(severities['error'], 'error')}, {count(severities['warning'], 'warning')}"
    verdict = "Incomplete" if result.errors else "Failed" if result.gate_failed else "Passed"
    strict = (
        f" ({option('strict', True)})"
        if result.strict and (severities["warning"] or not result.judged)
        else ""
    )
    if not result.judged:
        outcome = "" if result.passed else f"{verdict}{strict}: {tally}. "
        searched = f" {count(others, 'array')} searched for NaN and Inf." if others else ""
        return [f"{outcome}Nothing was checked: there is no factor to judge.{searched}"]
    return [*lines, f"{verdict}{strict}: {tally}. Checked {scope}."]
