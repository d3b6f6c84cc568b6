"""`condition`: the 2-norm condition number of factors or of layers."""

from collections.abc import Sequence
from dataclasses import replace

from kfac_cli.choices import Curvature, DampingMode, optional
from kfac_cli.measuring.curvature import require_compatible, require_layers
from kfac_cli.measuring.jobs import layer_heading, measure_layers, measuring, run_each, subjects
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Entry
from kfac_cli.numerics.precision import coarsest
from kfac_cli.numerics.spectra.measurements import Conditioning, Measurements, Status
from kfac_cli.options.damping import as_parameters, damping_from, worded
from kfac_cli.options.keywords import checked_keywords
from kfac_cli.report.content import Column, Finding, Row
from kfac_cli.report.remarks import Message
from kfac_cli.report.result import Result
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.opening import FilePath, Names, Source, Sources
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option
from kfac_cli.text import count, some

COLUMNS = (
    Column("source", "source"),
    Column("name", "name"),
    Column("size", "size"),
    Column("dtype", "type"),
    Column("condition", "condition"),
    Column("min_eigenvalue", "min eig"),
    Column("max_eigenvalue", "max eig"),
    Column("status", "status"),
    Column("layer", "layer"),
)


@checked_keywords
def condition(
    *sources: Source,
    damping: float | None = None,
    relative_damping: float | None = None,
    damping_mode: str | None = None,
    curvature: str | None = None,
    max_condition: float | None = None,
    layers: bool = False,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    raw: bool = False,
    precision: str | None = None,
    config: FilePath | None = None,
    names: Names = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Result:
    """The condition number of each factor M + damping I, or with `layers` of each G (x) A."""
    mode, workers = optional(DampingMode, "damping_mode", damping_mode), Workers(jobs, scheduler)
    kind, amount = (
        optional(Curvature, "curvature", curvature),
        damping_from(damping, relative_damping),
    )
    require_compatible(kind, mode)
    require_layers(kind, mode, layers)
    selection, shift, rows = Selection(select, exclude, raw, precision), amount or NO_DAMPING, []
    parameters: Row = {**as_parameters(amount), "max_condition": max_condition, "layers": layers}
    parameters["precision"] = precision
    with Sources(raw, config, names) as opened:
        snapshots, remarks = opened.many(sources)
        todo = subjects(snapshots, selection, layers, kind, mode, amount)
        measured, errors = measure_layers(todo.found, amount, mode, workers, precision=precision)
        each, more = run_each(todo.jobs(shift, precision), workers)
        remarks += todo.remarks + more
        for pair, layer, used in measured:
            size = layer.a.profile.size * layer.g.profile.size
            dtype = coarsest(side.profile.dtype for side in layer)
            damped = layer.damped(layer.shifts(shift, used))
            source = pair.a.source
            rows.append(_row(source, pair.name, pair.model_name, size, dtype, damped))
        for entry, x in each.items():
            rows.append(_row_of_one(entry, *todo.singles[entry], x, shift))
        gated = rows
        if max_condition is not None and not _findings(rows, max_condition):
            # A factor with no partner has no row among layers, and must not slip past the gate.
            work = {x: measuring(x, shift, precision=precision) for x in todo.unpaired}
            unpaired, more = run_each(work, workers)
            gated = rows + [
                _row_of_one(e, e.name, e.model_name, x, shift) for e, x in unpaired.items()
            ]
            remarks += more
    if layers:
        stated, heading = layer_heading(todo, amount, mode)
        parameters |= stated
        heading.insert(
            0,
            "condition = largest / smallest eigenvalue of "
            f"{'G (x) A' if measured or not each else 'the layer'}",
        )
    else:
        matrix = f"M + {worded(amount)} I" if amount else "M"
        heading = [f"condition = largest / smallest singular value of {matrix}"]
        if skew := [entry.name for entry, x in each.items() if x.singular_values is not None]:
            note = f"not symmetric, so judged by singular values: {some(skew, 3)}."
            errors.append(Message("note", note))
    result = Result("condition", COLUMNS, parameters, rows, remarks + errors, heading)
    if max_condition is not None:
        result = _gated(result, gated, max_condition)
    return result.delivered()


def _row_of_one(
    entry: Entry, name: str, layer: str | None, measured: Measurements, damping: Damping
) -> Row:
    profile = measured.profile
    return _row(entry.source, name, layer, profile.size, profile.dtype, measured.under(damping))


def _row(
    source: str, name: str, layer: str | None, size: int, dtype: str, found: Conditioning
) -> Row:
    return {
        "source": source,
        "name": name,
        "layer": layer,
        "size": size,
        "dtype": dtype,
        "condition": found.condition,
        "min_eigenvalue": found.low,
        "max_eigenvalue": found.high,
        "status": found.status,
    }


def _findings(rows: list[Row], limit: float) -> list[Finding]:
    findings = []
    for row in rows:
        if row["status"] in (Status.NON_FINITE, Status.INDEFINITE):
            rule, evidence = str(row["status"]), f"it is {row['status']}"
        elif not row["condition"] <= limit:
            rule, evidence = "max-condition", f"condition {row['condition']:.4g} is above {limit:g}"
        else:
            continue
        key, advice = (row["source"], row["name"]), "`kfac check` gives the likely cause."
        findings.append(Finding(rule, "error", *key, evidence, advice, (key,), layer=row["layer"]))
    return findings


def _gated(result: Result, rows: list[Row], limit: float) -> Result:
    """Return `result` with the verdict on `rows`: its own, and any for factors with no partner."""
    findings = _findings(rows, limit)
    gate = option("max_condition", limit)
    closing = []
    if findings:
        names = some(finding.name for finding in findings)
        closing.append(f"{gate} fails for {len(findings)} of {len(rows)}: {names}.")
    elif not result.errors:
        closing.append(f"{gate} holds for {count(len(result.rows), 'row')}.")
    return replace(result, findings=findings, closing=closing, gate_failed=bool(findings))
