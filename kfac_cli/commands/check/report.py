"""Turns the cases and findings of `check` into its rows and its verdict."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kfac_cli.commands.check.dampings import damping_lines, one_damping_for_all, shared_damping
from kfac_cli.commands.check.options import CheckOptions
from kfac_cli.commands.check.singular_count import singular_lines
from kfac_cli.commands.check.subjects import (
    ArrayCase,
    Case,
    CorrectedCase,
    DampedCase,
    DerivedCase,
    FactorCase,
    LayerCase,
    MissingCase,
    ParameterCase,
    StatelessCase,
    WeightCase,
)
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.options.config import Config
from kfac_cli.options.damping import as_option, as_parameters
from kfac_cli.report.content import Column, Finding, Row, RowKey, by_row
from kfac_cli.report.remarks import Message, Remark, troubled
from kfac_cli.report.result import Result
from kfac_cli.rules.gate import Gate
from kfac_cli.rules.narrowing import narrowing
from kfac_cli.sources.selection import IS_A_RECORDING, Selection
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
# What the last line calls each kind of case, in the order in which it counts them.
NOUNS: dict[type[Case], str] = {
    FactorCase: "factor",
    DerivedCase: "derived array",
    LayerCase: "layer",
    ArrayCase: "other array",
    WeightCase: "other array",
}
# A source with none of these has had nothing judged.
JUDGED = FactorCase | DerivedCase | ParameterCase | StatelessCase


class Examined(NamedTuple):
    """What `check` has read and measured, before any rule is applied."""

    snapshots: Sequence[Snapshot]
    cases: Sequence[Case]
    remarks: list[Remark]
    under_ekfac: bool  # some layer goes by its corrected eigenvalues


def report(
    examined: Examined, findings: list[Finding], options: CheckOptions, config: Config
) -> Result:
    """Return the result of `check`."""
    cases = examined.cases
    rows = _rows(examined, findings)
    remarks = [*examined.remarks, *_skipped(examined, rows, options)]
    has_errors = troubled(remarks) or any(finding.severity == "error" for finding in findings)
    has_judged = any(isinstance(case, JUDGED) for case in cases)
    if not (has_judged or has_errors or options.allow_empty):
        remarks.append(_nothing_to_judge(examined.snapshots))
    gate = Gate(findings, bool(options.strict), incomplete=troubled(remarks))
    settings = config.settings()
    parameters = {
        **settings._asdict(),
        **as_parameters(settings.damping),
        "curvature": "ekfac" if examined.under_ekfac else "kfac",
        "strict": gate.strict,
        "config": config.path,
        **shared_damping(cases),
    }
    return Result(
        "check",
        COLUMNS,
        parameters,
        rows,
        remarks,
        heading=damping_lines(cases),
        closing=_closing(cases, gate) if has_judged else [_on_searching(cases, gate)],
        caveats=list(narrowing(config, Selection(options.select, options.exclude), "source")),
        findings=findings,
        verdicts=True,
        files={snapshot.source: snapshot.address.path for snapshot in examined.snapshots},
        strict=gate.strict,
        gate_failed=gate.failed,
    )


def _rows(examined: Examined, findings: Sequence[Finding]) -> list[Row]:
    """Return a row for each array, in the order of the sources and then of the names."""
    against = by_row(findings)
    conditions = _damped_conditions(examined.cases)
    place = {snapshot.source: i for i, snapshot in enumerate(examined.snapshots)}
    rows = []
    for case in sorted(examined.cases, key=lambda case: (place[case.source], natural(case.name))):
        own = against[case.key]
        if not _has_row(case, has_findings=bool(own)):
            continue
        rules = dict.fromkeys(finding.rule for finding in own)
        row = {
            "source": case.source,
            "name": case.name,
            "status": own[0].severity if own else "ok",
            "rules": " ".join(rules) or None,
            "layer": case.model_name,
            "condition": conditions.get(case.key),
        }
        rows.append(row)
    return rows


def _has_row(case: Case, has_findings: bool) -> bool:
    if isinstance(case, ArrayCase):
        return has_findings or not case.quiet
    if isinstance(case, MissingCase | StatelessCase):
        return has_findings
    return isinstance(case, FactorCase | WeightCase | DerivedCase)


def _damped_conditions(cases: Sequence[Case]) -> dict[RowKey, float | None]:
    """Return the condition number of the matrix that the library inverts, for each array.

    That is the damped factor in `factor` mode, and the whole damped layer otherwise. It is given
    only under a damping or a limit, and is None where bounds cleared a factor, so that no
    eigenvalues were computed.
    """
    conditions: dict[RowKey, float | None] = {}
    for case in cases:
        if not isinstance(case, DampedCase):
            continue
        if case.settings.damping is None and not case.settings.max_condition:
            continue
        condition = case.damped.condition
        known = None if any(side.measured.inner for side in case.sides) else condition
        # A layer comes after its factors, and takes their place.
        if case.is_inverted or (isinstance(case, FactorCase) and math.isnan(condition)):
            conditions.update(dict.fromkeys(case.row_keys, known))
        elif isinstance(case, FactorCase):
            conditions.setdefault(case.key, known)
    # A derived array has the condition of what it is derived from.
    layers = {case.layer for case in cases if isinstance(case, DerivedCase) and case.layer}
    for layer in layers:
        for axis in layer.axes:
            origins = [x for x in (axis.covariance, layer.corrected) if x and x.key in conditions]
            for entry in axis.derived if origins else ():
                conditions.setdefault(entry.key, conditions[origins[0].key])
    return conditions


def _skipped(examined: Examined, rows: Sequence[Row], options: CheckOptions) -> Iterator[Remark]:
    """Yield the remarks on all that is selected and has no row."""
    listed = {(row["source"], row["name"]) for row in rows}
    judged: set[Entry] = set()
    for snapshot in examined.snapshots:
        judged.update(x for x in (*snapshot.arrays, *snapshot.auxiliary) if x.key in listed)
        judged.update(entry for layer in snapshot.layers for entry in layer.covariances)
    why = "it is no part of the curvature, so it was only searched for NaN and Inf."
    return left_out(examined.snapshots, Selection(options.select, options.exclude), judged, why)


def _in_parameters(cases: Sequence[Case]) -> set[RowKey]:
    """Return the arrays that were judged as parts of a parameter, and the weights of those."""
    entries: list[Entry | None] = []
    for case in cases:
        if isinstance(case, ParameterCase):
            entries += [*case.moments.judged, case.moments.counter, case.layer.weight]
        elif isinstance(case, StatelessCase):
            entries += [layer.weight for layer in case.stateless]
    return {entry.key for entry in entries if entry}


def _count_layers(cases: Sequence[Case]) -> int:
    """Return how many layers had both factors judged, sound or not, or else their EK-FAC arrays."""
    corrected = {x.layer.corrected for x in cases if isinstance(x, CorrectedCase) and x.layer}
    sides = Counter(x.layer for x in cases if isinstance(x, FactorCase))
    pairs = [layer for layer, judged in sides.items() if layer and layer.is_layer and judged == 2]
    return len(corrected) + sum(layer.corrected not in corrected for layer in pairs)


def _scope(cases: Sequence[Case]) -> str:
    """Return what was judged, as in `3 parameters, 6 factors, 2 other arrays`."""
    counted = _in_parameters(cases)
    counts = Counter(
        NOUNS.get(type(case))
        for case in cases
        if not (isinstance(case, ArrayCase) and case.key in counted)
    )
    counts["layer"] = _count_layers(cases)
    owners = {(x.source, x.layer.owner) for x in cases if isinstance(x, ParameterCase)}
    stateless = sum(len(case.stateless) for case in cases if isinstance(case, StatelessCase))
    parts = []
    if owners or stateless:
        parts.append(count(len(owners) + stateless, "parameter"))
    if stateless:
        parts[0] += f" ({stateless if owners else 'all'} with no state)"
    parts += [count(counts[noun], noun) for noun in dict.fromkeys(NOUNS.values()) if counts[noun]]
    return ", ".join(parts)


def _nothing_to_judge(snapshots: Sequence[Snapshot]) -> Message:
    sources = some(snapshot.source for snapshot in snapshots)
    text = (
        f"there is no factor to judge in {sources}, and no optimiser's state, so it cannot pass. "
    )
    if all(snapshot.is_recording for snapshot in snapshots):
        text += f"It {IS_A_RECORDING} "
    text += f"To search it for NaN and Inf alone, give {option('allow_empty', True)}."
    return Message("error", text)


def _closing(cases: Sequence[Case], gate: Gate) -> list[str]:
    """Return the last lines: any damping that mends all, then the verdict and what was judged."""
    lines = singular_lines(cases)
    for rule in ("not-invertible", "max-condition"):
        if enough := one_damping_for_all(cases, gate.findings, rule):
            lines.append(f"With {as_option(enough)}, {rule} is gone.")
    return [*lines, *gate.pointer, f"{gate.verdict} Checked {_scope(cases)}."]


def _on_searching(cases: Sequence[Case], gate: Gate) -> str:
    """Return the last line for sources that could only be searched for NaN and Inf."""
    line = "Nothing was checked: there is no factor to judge."
    if gate.failed:
        line = f"{gate.verdict} {line}"
    if searched := sum(isinstance(case, ArrayCase | WeightCase) for case in cases):
        line += f" {count(searched, 'array')} searched for NaN and Inf."
    return line
