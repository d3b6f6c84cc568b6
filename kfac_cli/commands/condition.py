"""`condition`: the 2-norm condition number of factors or of layers."""

from collections.abc import Sequence
from dataclasses import replace

from kfac_cli.choices import DampingMode, optional
from kfac_cli.commands.keywords import checked_keywords
from kfac_cli.commands.measuring import (
    measure_layers,
    measuring,
    not_measured,
    run_each,
    stated_modes,
)
from kfac_cli.commands.selection import (
    Selection,
    require_factors,
)
from kfac_cli.commands.sources import Source, Sources
from kfac_cli.core.precision import coarsest
from kfac_cli.core.spectra.measurements import Conditioning, Status
from kfac_cli.model.result import Column, Finding, Result, Row, Said
from kfac_cli.spelling import option
from kfac_cli.text import count, some
from kfac_cli.workers import Workers

COLUMNS = (
    Column("source", "source"),
    Column("name", "name"),
    Column("size", "size"),
    Column("dtype", "type"),
    Column("condition", "condition"),
    Column("min_eigenvalue", "min eig"),
    Column("max_eigenvalue", "max eig"),
    Column("status", "status"),
)


@checked_keywords
def condition(
    *sources: Source,
    damping: float | None = None,
    damping_mode: str | None = None,
    max_condition: float | None = None,
    layers: bool = False,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    raw: bool = False,
    precision: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Result:
    """The condition number of each factor M + damping I, or with `layers` of each G (x) A."""
    mode, workers = optional(DampingMode, "damping_mode", damping_mode), Workers(jobs, scheduler)
    selection, shift, rows = Selection(select, exclude, raw, precision), damping or 0.0, []
    parameters: Row = {"damping": damping, "max_condition": max_condition, "layers": layers}
    parameters["precision"] = precision
    with Sources(raw) as opened:
        snapshots, remarks = opened.many(sources)
        found = require_factors(snapshots, selection, layers)
        remarks += found.remarks + not_measured(snapshots, selection, found, layers)
        if layers:
            measured, errors = measure_layers(found, damping, mode, workers, precision=precision)
            modes = [mode or pair.a.block.mode for pair in found.layers]
            parameters["damping_mode"], heading = stated_modes(modes, damping)
            heading.insert(0, "condition = largest / smallest eigenvalue of G (x) A")
            for pair, layer, used in measured:
                size = layer.a.profile.size * layer.g.profile.size
                dtype = coarsest(side.profile.dtype for side in layer)
                damped = layer.damped(layer.shifts(shift, used))
                rows.append(_row(pair.a.entry.source, pair.name, size, dtype, damped))
        else:
            work = {f.entry: measuring(f.entry, shift, precision=precision) for f in found.factors}
            each, errors = run_each(work, workers)
            matrix = f"M + {damping:g} I" if damping else "M"
            heading = [f"condition = largest / smallest singular value of {matrix}"]
            for entry, x in each.items():
                rows.append(_row(*entry.key, x.profile.size, x.profile.dtype, x.damped(shift)))
            if mode:
                note = f"{option('damping_mode')} applies to {option('layers', True)}."
                errors.append(Said("note", f"{note} Each factor gets M + L I."))
            if skew := [entry.name for entry, x in each.items() if x.singular_values is not None]:
                note = f"not symmetric, so judged by singular values: {some(skew, 3)}."
                errors.append(Said("note", note))
    result = Result("condition", COLUMNS, parameters, rows, remarks + errors, heading)
    return (result if max_condition is None else _gated(result, max_condition)).delivered()


def _row(source: str, name: str, size: int, dtype: str, found: Conditioning) -> Row:
    return {
        "source": source,
        "name": name,
        "size": size,
        "dtype": dtype,
        "condition": found.condition,
        "min_eigenvalue": found.low,
        "max_eigenvalue": found.high,
        "status": found.status,
    }


def _gated(result: Result, limit: float) -> Result:
    findings = []
    for row in result.rows:
        if row["status"] in (Status.NON_FINITE, Status.INDEFINITE):
            rule, evidence = str(row["status"]), f"it is {row['status']}"
        elif not row["condition"] <= limit:
            rule, evidence = "max-condition", f"condition {row['condition']:.4g} is above {limit:g}"
        else:
            continue
        key, advice = (row["source"], row["name"]), "`kfac check` gives the likely cause."
        findings.append(Finding(rule, "error", *key, evidence, advice, (key,)))
    gate, rows = option("max_condition", limit), len(result.rows)
    if findings:
        closing = [f"{gate} fails for {len(findings)} of {rows}: {some(f.name for f in findings)}."]
    else:
        closing = [] if result.errors else [f"{gate} holds for {count(rows, 'row')}."]
    return replace(result, findings=findings, closing=closing, gate_failed=bool(findings))
