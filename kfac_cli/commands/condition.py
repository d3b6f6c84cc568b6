"""`condition`: the 2-norm condition number of factors or of layers."""

from collections.abc import Sequence

from kfac_cli.choices import DampingMode
from kfac_cli.commands.analysis import analyse_layers, analysis_job, succeeded
from kfac_cli.commands.selection import Selection, open_sources, require_factors
from kfac_cli.core.conditioning import Conditioning, Status
from kfac_cli.core.precision import coarsest
from kfac_cli.errors import require_range
from kfac_cli.report import Column, Finding, Report, Row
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


def condition(
    texts: Sequence[str],
    damping: float | None,
    mode: DampingMode | None,
    limit: float | None,
    layers: bool,
    selection: Selection,
    workers: Workers,
) -> Report:
    require_range("--damping", damping, 0)
    require_range("--max-condition", limit, 1)
    parameters = {"damping": damping, "max_condition": limit, "layers": layers}
    report = Report("condition", COLUMNS, parameters | {"precision": selection.precision})
    found = require_factors(open_sources(texts, selection.raw, report), selection, report, layers)
    if layers:
        report.heading.append("condition = largest / smallest eigenvalue of G (x) A")
        analysed = analyse_layers(found, damping, mode, selection.precision, workers, report)
        for pair, layer, used in analysed:
            size = layer.a.profile.size * layer.g.profile.size
            dtype = coarsest(side.profile.dtype for side in layer)
            result = layer.damped(layer.shifts(damping or 0.0, used))
            report.rows.append(_row(pair.a.source.text, pair.name, size, dtype, result))
    else:
        matrix = f"M + {damping:g} I" if damping else "M"
        report.heading.append(f"condition = largest / smallest singular value of {matrix}")
        if mode:
            report.notes.append("--damping-mode applies to --layers. Each factor gets M + L I.")
        jobs = [analysis_job(f, damping or 0.0, selection.precision) for f in found.factors]
        for factor, analysis in succeeded(found.factors, workers.each(jobs), report):
            profile, result = analysis.profile, analysis.damped(damping or 0.0)
            report.rows.append(_row(*factor.key, profile.size, profile.dtype, result))
        if skew := [r["name"] for r in report.rows if _by_singular_values(r)]:
            report.notes.append(f"not symmetric, so judged by singular values: {some(skew, 3)}.")
    if limit is not None:
        _gate(report, limit)
    return report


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


def _by_singular_values(row: Row) -> bool:
    return row["min_eigenvalue"] is None and row["status"] is not Status.NON_FINITE


def _gate(report: Report, limit: float) -> None:
    for row in report.rows:
        if row["status"] in (Status.NON_FINITE, Status.INDEFINITE):
            rule, evidence = str(row["status"]), f"it is {row['status']}"
        elif not row["condition"] <= limit:
            rule, evidence = "max-condition", f"condition {row['condition']:.4g} is above {limit:g}"
        else:
            continue
        key, advice = (row["source"], row["name"]), "`kfac check` gives the likely cause."
        report.findings.append(Finding(rule, "error", *key, evidence, advice, (key,)))
    report.gate_failed = bool(report.findings)
    if report.gate_failed:
        report.summary.append(
            f"--max-condition {limit:g} fails for {len(report.findings)} of {len(report.rows)}: "
            f"{some(finding.name for finding in report.findings)}."
        )
    elif not report.errors:
        report.summary.append(
            f"--max-condition {limit:g} holds for {count(len(report.rows), 'row')}."
        )
