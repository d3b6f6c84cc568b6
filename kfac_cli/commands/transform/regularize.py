"""`regularize`: damp and clamp a source's factors, and copy the rest of it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kfac_cli.choices import DampingMode
from kfac_cli.commands.transform.operands import require_bounds, require_shape
from kfac_cli.commands.transform.rewrite import Rewrite
from kfac_cli.errors import InvalidParameterError
from kfac_cli.limits import require_matrix
from kfac_cli.measuring.curvature import on_relative
from kfac_cli.model.arrays import Array, is_square
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Text
from kfac_cli.numerics.spectra.damping import split
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY
from kfac_cli.numerics.spectra.regularization import Bounds, regularize
from kfac_cli.numerics.survey import survey
from kfac_cli.options.damping import as_option, as_parameters, worded
from kfac_cli.output.writer import Output, small_values, widening
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Remark, Skipped, troubled
from kfac_cli.report.result import Result
from kfac_cli.runtime.progress import track
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.factors import FACTOR, Factor, Found, find_factors
from kfac_cli.sources.opening import Sources, described
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option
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
    damping: Damping | None,
    mode: DampingMode | None,
    selection: Selection,
    output: Output,
) -> Result:
    if damping is None and bounds == Bounds():
        options = some(map(option, [*bounds._fields, "damping"]))
        raise InvalidParameterError(f"there is nothing to do. Give at least one of {options}.")
    require_bounds(bounds)
    parameters = bounds._asdict() | as_parameters(damping)
    with Sources(selection.raw, selection.config) as opened:
        snapshot = opened.one(text)
        found = find_factors([snapshot], selection, by_layer=False)
        remarks = described([snapshot]) + found.remarks + on_relative([snapshot], damping)
        if troubled(remarks):
            note = f"nothing was written. {option('exclude')} leaves an unreadable array out."
            return Result("regularize", COLUMNS, parameters, [], [*remarks, Message("note", note)])
        if not found.factors and found.derived and snapshot.named:
            raise InvalidParameterError(
                f"{text} is derived from a factor, and must not be altered as if it were one. "
                "Regularise the factor."
            )
        if not found.factors:
            raise selection.nothing_matched([snapshot], FACTOR)
        arrays = [factor.entry.array for factor in found.factors]
        for array in arrays:
            require_shape(
                array, is_square(array.shape) or array.ndim == 1, "square to be regularised"
            )
        if damping is not None:
            remarks += _on_mode(found, mode)
            parameters["damping_mode"] = mode = mode or DampingMode.FACTOR
        changed = {factor.entry.whole.name for factor in found.factors}
        rewrite = Rewrite(snapshot, changed, selection, output)
        run = _Run(bounds, _shifts(found, damping, mode), selection.precision, output)
        start = Result(
            "regularize", COLUMNS, parameters, [], remarks, [_steps(bounds, damping, mode)]
        )
        with Workers().every_free_core(max(x.shape[-1] for x in arrays if x.ndim)):
            result = rewrite.write(start, run.results(rewrite.items, found.factors))

    verb, remarks = "passed over" if output.output is None else "copied unchanged", run.remarks
    for names, why in (
        (run.weights, f"{verb}, as probably weights"),
        (
            [x.name for x in rewrite.items if x.name not in changed],
            f"{verb}, as not factors or not selected",
        ),
        (
            [x.name for x in snapshot.arrays if x in snapshot.applied],
            "passed over, as derived from the factors",
        ),
        ([entry.name for entry in snapshot.auxiliary], "passed over, as not the layout's factors"),
    ):
        remarks += [Skipped(text, name, f"it was {why}.") for name in names]
        if names:
            remarks.append(
                Message("note", f"{count(len(names), 'array')} {why}: {some(names, 3)}.")
            )
    altered = {row["name"] for row in run.rows if row["relative_change"]}
    if stale := {
        x.name: None for f in found.factors if f.entry.name in altered for x in _dependants(f)
    }:
        why = "now out of date, since their factors changed. Have the library derive them anew."
        remarks.append(Message("warning", f"{some(stale)}: {why}"))
    if run.unfit:
        given = as_option(damping or NO_DAMPING, with_value=False)
        why = f"still not positive definite. Raise {given}."
        remarks.append(Message("warning", f"{some(run.unfit)}: {why}"))
    remarks += widening((selection.precision or a.dtype, output.result_type([a])) for a in arrays)
    return replace(result, rows=run.rows, values=run.shown, remarks=[*result.remarks, *remarks])


def _dependants(factor: Factor) -> list[Entry]:
    own = [x for part in factor.layer.axes if part.covariance is factor.entry for x in part.derived]
    return own + ([factor.layer.corrected] if factor.layer.corrected else [])


def _on_mode(found: Found, mode: DampingMode | None) -> list[Remark]:
    """Exact damping is added to the product, so no two factors can hold it."""
    if mode is DampingMode.EXACT and found.layers:
        raise InvalidParameterError(
            f"{option('damping_mode', 'exact')} cannot be written as two factors. Use factor or pi "
            "here, or give exact to `kfac precondition`."
        )
    if mode is None and any(pair.mode is DampingMode.EXACT for pair in found.layers):
        return [Message("note", "this library damps in exact mode, which two factors cannot hold.")]
    return found.warn_of_halves(lambda _: mode is DampingMode.PI)


def _shifts(found: Found, damping: Damping | None, mode: DampingMode | None) -> dict[Factor, float]:
    """What is added to each factor's diagonal."""

    def mean(factor: Factor) -> float:
        array = factor.entry.array
        trace = float(array.load().sum()) if array.ndim == 1 else survey(array).trace
        return trace / array.shape[0]

    damping = damping or NO_DAMPING
    shifts = {f: damping.shift(mean(f) if damping.relative else 0.0) for f in found.factors}
    if damping and mode is DampingMode.PI:
        factors = {factor.entry: factor for factor in found.factors}
        for layer in found.layers:
            a, g = factors[layer.a], factors[layer.g]
            shifts[a], shifts[g], _ = split(damping, mode, mean(a), mean(g))
    return shifts


def _steps(bounds: Bounds, damping: Damping | None, mode: DampingMode | None) -> str:
    steps = ["symmetrise"] + (
        [] if damping is None else [f"add damping {worded(damping)} in {mode} mode"]
    )
    words = "eigenvalues >=", "eigenvalues <=", "condition <="
    if limits := [f"{w} {v:g}" for w, v in zip(words, bounds, strict=True) if v is not None]:
        steps.append(f"clamp to {' and '.join(limits)}")
    return ", ".join(steps)


class _Run:
    """Regularises one array at a time, so that a dump need not fit in memory."""

    def __init__(
        self, bounds: Bounds, shifts: dict[Factor, float], precision: str | None, output: Output
    ) -> None:
        self.bounds, self.shifts, self.precision, self.output = bounds, shifts, precision, output
        self.rows, self.remarks = list[Row](), list[Remark]()
        self.weights, self.unfit, self.shown = (
            list[str](),
            list[str](),
            dict[str, list[list[float]]](),
        )

    def results(
        self, items: list[Entry | Text], factors: list[Factor]
    ) -> Iterator[tuple[Entry | Text, Array | None]]:
        members = defaultdict[str, list[Factor]](list)
        for factor in factors:
            members[factor.entry.whole.name].append(factor)
        for item in track(items, len(items), "Regularising"):
            values = self._result(members[item.name]) if item.name in members else None
            if values is not None and len(factors) == 1:
                self.shown = small_values({item.name: values})
            yield item, values
        if not self.rows:
            raise InvalidParameterError(
                f"{factors[0].entry.source} has no factors: {some(self.weights)} are named as "
                "weights or far from symmetric. Name one as FILE:NAME to regularise it anyway."
            )

    def _result(self, factors: list[Factor]) -> Array | None:
        """The regularised matrix or stack, or None if it is to be copied."""
        whole = factors[0].entry.whole
        dtype = self.output.result_type([whole.array])
        if factors[0].layer.is_weight:
            self.weights.append(whole.name)
            return None
        if not factors[0].entry.stack:
            return self._matrix(factors[0], dtype)
        if factors[0].layer.presumed and survey(whole.array).asymmetry > WEIGHT_ASYMMETRY:
            self.weights.append(whole.name)
            return None
        require_matrix(whole.array.label, whole.array.shape, copies=2)
        stack = np.array(whole.array.read(), dtype=dtype)
        for factor in factors:
            if (values := self._matrix(factor, dtype)) is not None:
                stack[factor.entry.index] = values
        return stack

    def _matrix(self, factor: Factor, dtype: str) -> Array | None:
        name, array, damping = factor.entry.name, factor.entry.array, self.shifts[factor]
        made = regularize(array, self.bounds, damping, dtype, self.precision, factor.layer.presumed)
        if made is None:
            self.weights.append(name)
            return None
        wider = f" Use {option('dtype', 'float64')}." if dtype == "float32" else ""
        if made.overshot is not None:
            raised = f"raised the floor from {made.overshot:.3g} to {made.after.low:.3g}"
            self.remarks.append(
                Message("warning", f"{name}: the margin for {dtype} rounding {raised}.{wider}")
            )
        if damping and not made.relative_change and array.dtype == dtype:
            self.remarks.append(
                Message("warning", f"{name}: the damping is lost in {dtype} rounding.{wider}")
            )
        if damping and not made.after.invertible:
            self.unfit.append(name)
        before, (after, _, low, high) = made.before.condition, made.after
        cells = name, before, after, low, high, made.relative_change
        self.rows.append({column.key: cell for column, cell in zip(COLUMNS, cells, strict=True)})
        return made.matrix
