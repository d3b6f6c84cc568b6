"""`regularize`: damp and clamp a source's factors, and copy the rest of it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from kfac_cli.arrays import Array
from kfac_cli.choices import DampingMode
from kfac_cli.commands.output import Output, note_widening, show_values
from kfac_cli.commands.rewrite import Rewrite
from kfac_cli.commands.selection import Factor, Found, Selection, describe, find_factors
from kfac_cli.core.algebra import require_shape
from kfac_cli.core.damping import split
from kfac_cli.core.profile import WEIGHT_ASYMMETRY
from kfac_cli.core.regularization import Bounds, regularize
from kfac_cli.core.survey import is_square, survey
from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.io.layouts import Entry
from kfac_cli.io.source import open_source
from kfac_cli.limits import require_matrix
from kfac_cli.progress import track
from kfac_cli.report import Column, Report
from kfac_cli.text import count, some

COLUMNS = (
    Column("name", "name"),
    Column("condition_before", "condition before"),
    Column("condition_after", "condition after"),
    Column("min_eigenvalue", "min eig"),
    Column("max_eigenvalue"),
    Column("relative_change", "relative change"),
)


def regularize_source(
    text: str,
    bounds: Bounds,
    damping: float | None,
    mode: DampingMode | None,
    selection: Selection,
    output: Output,
) -> Report:
    _validate(bounds, damping)
    report = Report("regularize", COLUMNS, bounds._asdict() | {"damping": damping})
    source = open_source(text, selection.raw)
    describe([source], report)
    found = find_factors([source], selection, report)
    if report.errors:
        report.notes.append("nothing was written. --exclude leaves an unreadable array out.")
        return report
    if not found.factors:
        raise selection.nothing_matched([source], "factor (a square matrix)")
    for factor in found.factors:
        require_shape(factor.array, is_square(factor.array.shape), "square to be regularised")
    mode = DampingMode.FACTOR if damping is None else _usable_mode(found, mode, report)
    shifts = _shifts(found, damping, mode)
    _state_steps(bounds, damping, mode, report)
    changed = {factor.entry.name for factor in found.factors}
    rewrite = Rewrite(source, changed, selection, output, report)
    run = _Run(bounds, shifts, selection.precision, output, report)
    rewrite.write(run.results(rewrite.entries, found.factors))

    verb = "passed over" if output.target is None else "copied unchanged"
    for names, why in (
        (run.weights, f"{verb}, as far from symmetric and so probably weights"),
        (
            [e.name for e in rewrite.entries if e.name not in changed],
            f"{verb}, as not factors or not selected",
        ),
        ([e.name for e in source.entries if e.beside], "passed over, as not the layout's factors"),
    ):
        if names:
            report.notes.append(f"{count(len(names), 'array')} {why}: {some(names, 3)}.")
    if run.unfit:
        report.warnings.append(f"{some(run.unfit)}: still not positive definite. Raise --damping.")
    arrays = [factor.array for factor in found.factors]
    note_widening(
        report, [(selection.precision or a.dtype, output.result_type([a])) for a in arrays]
    )
    return report


def _validate(bounds: Bounds, damping: float | None) -> None:
    if damping is None and bounds == Bounds():
        raise InvalidParameterError(
            "there is nothing to do. Give at least one of --min-eigenvalue, --max-eigenvalue, "
            "--max-condition and --damping."
        )
    bounds.validate()
    require_range("--damping", damping, 0)


def _usable_mode(found: Found, mode: DampingMode | None, report: Report) -> DampingMode:
    """Exact damping is added to the product, so no two factors can hold it."""
    if mode is DampingMode.EXACT and found.layers:
        raise InvalidParameterError(
            "--damping-mode exact cannot be written as two factors. Use factor or pi here, "
            "or give exact to `kfac precondition`."
        )
    if mode is None and any(pair.a.mode is DampingMode.EXACT for pair in found.layers):
        report.notes.append("this library damps in exact mode, which two factors cannot hold.")
    found.warn_of_halves(lambda _: mode is DampingMode.PI, report)
    return mode or DampingMode.FACTOR


def _shifts(found: Found, damping: float | None, mode: DampingMode) -> dict[str, float]:
    """What is added to each factor's diagonal."""
    shifts = {factor.name: damping or 0.0 for factor in found.factors}
    if damping and mode is DampingMode.PI:
        for _, a, g in found.layers:
            means = [(survey(x.array).trace or 0.0) / x.array.shape[0] for x in (a, g)]
            shifts[a.name], shifts[g.name], _ = split(damping, mode, *means)
    return shifts


def _state_steps(bounds: Bounds, damping: float | None, mode: DampingMode, report: Report) -> None:
    steps = ["symmetrise"]
    if damping is not None:
        report.parameters["damping_mode"] = mode
        steps.append(f"add damping {damping:g} in {mode} mode")
    words = "eigenvalues >=", "eigenvalues <=", "condition <="
    if limits := [f"{w} {v:g}" for w, v in zip(words, bounds, strict=True) if v is not None]:
        steps.append(f"clamp to {' and '.join(limits)}")
    report.heading.append(", ".join(steps))


@dataclass
class _Run:
    """Regularises one array at a time, so that a dump need not fit in memory."""

    bounds: Bounds
    shifts: dict[str, float]
    precision: str | None
    output: Output
    report: Report
    weights: list[str] = field(default_factory=list)
    unfit: list[str] = field(default_factory=list)

    def results(
        self, entries: list[Entry], factors: list[Factor]
    ) -> Iterator[tuple[Entry, Array | None]]:
        members = defaultdict[str, list[Factor]](list)
        for factor in factors:
            members[factor.entry.name].append(factor)
        for entry in track(entries, len(entries), "Regularising"):
            values = self._result(entry, members[entry.name]) if entry.name in members else None
            if values is not None and len(factors) == 1:
                show_values(self.report, entry.name, values)
            yield entry, values
        if not self.report.rows:
            raise InvalidParameterError(
                f"{factors[0].source.text} has no factors: {some(self.weights)} are far from "
                "symmetric, so probably weights. Name one as FILE:NAME to regularise it anyway."
            )

    def _result(self, entry: Entry, factors: list[Factor]) -> Array | None:
        """The regularised matrix or stack, or None if it is to be copied."""
        dtype = self.output.result_type([entry.array])
        if not factors[0].stacked:
            return self._matrix(factors[0], dtype)
        if not factors[0].trusted and (survey(entry.array).asymmetry or 0) > WEIGHT_ASYMMETRY:
            self.weights.append(entry.name)
            return None
        require_matrix(entry.array.label, entry.array.shape, copies=2)
        stack = np.array(entry.array.read(), dtype=dtype)
        for factor in factors:
            if (values := self._matrix(factor, dtype)) is not None:
                stack[int(factor.name.rpartition("/")[2])] = values
        return stack

    def _matrix(self, factor: Factor, dtype: str) -> Array | None:
        damping, skip_weight = self.shifts[factor.name], not factor.trusted
        result = regularize(factor.array, self.bounds, damping, dtype, self.precision, skip_weight)
        if result is None:
            self.weights.append(factor.name)
            return None
        wider = " --dtype float64 needs a far smaller one." if dtype == "float32" else ""
        if result.overshot is not None:
            self.report.warnings.append(
                f"{factor.name}: the margin for {dtype} rounding raised the floor from "
                f"{result.overshot:.3g} to {result.after.low:.3g}.{wider}"
            )
        if damping and not result.relative_change and factor.array.dtype == dtype:
            remedy = " Use --dtype float64." if dtype == "float32" else ""
            self.report.warnings.append(
                f"{factor.name}: the damping is lost in {dtype} rounding.{remedy}"
            )
        if damping and not result.after.invertible:
            self.unfit.append(factor.name)
        self.report.rows.append(
            {
                "name": factor.name,
                "condition_before": result.before.condition,
                "condition_after": result.after.condition,
                "min_eigenvalue": result.after.low,
                "max_eigenvalue": result.after.high,
                "relative_change": result.relative_change,
            }
        )
        return result.matrix
