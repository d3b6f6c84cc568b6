"""`regularize`: damp and clamp a source's factors, and copy the rest of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kfac_cli.choices import DampingMode
from kfac_cli.commands.transform.operands import require_bounds, require_shape
from kfac_cli.commands.transform.options import RegularizeOptions
from kfac_cli.commands.transform.regularizer import Regularizer
from kfac_cli.commands.transform.rewrite import Rewrite
from kfac_cli.errors import InvalidParameterError
from kfac_cli.measuring.curvature import on_relative
from kfac_cli.model.arrays import LazyArray, is_square
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.spectra.damping import split
from kfac_cli.numerics.spectra.regularization import Bounds
from kfac_cli.numerics.survey import survey
from kfac_cli.options.config_file import load_config
from kfac_cli.options.damping import as_option, as_parameters, worded
from kfac_cli.options.unapplied import warn_of_unapplied
from kfac_cli.output.writer import widening, written_type
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Remark, Skipped, troubled
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.factors import FACTOR, Factor, Found, find_factors
from kfac_cli.sources.opening import Source, Sources, described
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


def regularize(source: Source, options: RegularizeOptions, runtime: Runtime) -> Result:
    """Write `source` again with its selected factors damped and clamped, and a row for each."""
    damping = options.given_damping()
    mode = options.damping_mode or DampingMode.FACTOR
    bounds = Bounds(options.min_eigenvalue, options.max_eigenvalue, options.max_condition)
    if damping is None and bounds == Bounds():
        choices = some(map(option, [*bounds._fields, "damping"]))
        raise InvalidParameterError(f"there is nothing to do. Give at least one of {choices}.")
    require_bounds(bounds)
    parameters = bounds._asdict() | as_parameters(damping)
    selection = Selection(options.select, options.exclude)
    config = load_config(options.config)
    with Sources(options.raw, config) as opened:
        snapshot = opened.one(source)
        found = find_factors([snapshot], selection, by_layer=False)
        remarks = described([snapshot]) + found.remarks + on_relative([snapshot], damping)
        remarks += warn_of_unapplied(config, options, runtime)
        if troubled(remarks):
            note = f"nothing was written. {option('exclude')} leaves an unreadable array out."
            return Result("regularize", COLUMNS, parameters, [], [*remarks, Message("note", note)])
        arrays = _factor_arrays(found, snapshot, selection)
        if damping is not None:
            remarks += _on_mode(found, options.damping_mode)
            parameters["damping_mode"] = mode
        changed = {factor.entry.whole.name for factor in found.factors}
        rewrite = Rewrite(snapshot, changed, selection, options, runtime.returns_arrays)
        regularizer = Regularizer(_shifts(found, damping or NO_DAMPING, mode), bounds, options)
        heading = [_steps(bounds, damping, mode)]
        result = Result("regularize", COLUMNS, parameters, [], remarks, heading)
        workers = Workers(runtime=runtime)
        with workers.every_free_core(max(array.shape[-1] for array in arrays)):
            items = workers.track(rewrite.items, len(rewrite.items), "Regularising")
            result = rewrite.write(result, regularizer.results(items))

    remarks = [*result.remarks, *regularizer.warnings]
    others = [item.name for item in rewrite.items if item.name not in changed]
    is_copied = options.output is not None or runtime.returns_arrays
    verb = "copied unchanged" if is_copied else "passed over"
    unchanged = _unchanged(snapshot, regularizer.weights, others, verb)
    remarks += _on_unchanged(snapshot.source, unchanged)
    remarks += _on_out_of_date(found.factors, regularizer.rows)
    if damping and regularizer.not_definite:
        given = as_option(damping, with_value=False)
        text = f"{some(regularizer.not_definite)}: still not positive definite. Raise {given}."
        remarks.append(Message("warning", text))
    remarks += widening(
        (options.precision or array.dtype, written_type(options, [array])) for array in arrays
    )
    return replace(result, rows=regularizer.rows, values=regularizer.shown, remarks=remarks)


def _factor_arrays(found: Found, snapshot: Snapshot, selection: Selection) -> list[LazyArray]:
    """Return the arrays of the factors, or raise unless there are some, each [d, d] or [d]."""
    if not found.factors and found.derived and snapshot.named:
        raise InvalidParameterError(
            f"{snapshot.source} is derived from a factor, and must not be altered as if it were "
            "one. Regularise the factor."
        )
    if not found.factors:
        raise selection.nothing_matched([snapshot], FACTOR)
    arrays = [factor.entry.array for factor in found.factors]
    for array in arrays:
        require_shape(array, is_square(array.shape) or array.ndim == 1, "square to be regularised")
    return arrays


def _on_mode(found: Found, mode: DampingMode | None) -> list[Remark]:
    """Refuse a given `mode` that two factors cannot hold, and say where damping is not as meant.

    Exact damping is added to the product, so no two factors can hold it.
    """
    if mode is DampingMode.EXACT and found.layers:
        raise InvalidParameterError(
            f"{option('damping_mode', 'exact')} cannot be written as two factors. Use factor or pi "
            "here, or give exact to `kfac precondition`."
        )
    if mode is None and any(layer.mode is DampingMode.EXACT for layer in found.layers):
        return [Message("note", "this library damps in exact mode, which two factors cannot hold.")]
    return found.warn_of_halves(lambda _: mode is DampingMode.PI)


def _shifts(found: Found, damping: Damping, mode: DampingMode) -> dict[Factor, float]:
    """Return what is added to each factor's diagonal."""
    shifts = {}
    for factor in found.factors:
        if damping.relative:
            shifts[factor] = damping.shift(_mean_eigenvalue(factor.entry.array))
        else:
            shifts[factor] = damping.amount
    if damping and mode is DampingMode.PI:
        factors = {factor.entry: factor for factor in found.factors}
        for layer in found.layers:
            mean_a = _mean_eigenvalue(layer.a.array)
            mean_g = _mean_eigenvalue(layer.g.array)
            shared = split(damping, mode, mean_a, mean_g)
            shifts[factors[layer.a]] = shared.a
            shifts[factors[layer.g]] = shared.g
    return shifts


def _mean_eigenvalue(array: LazyArray) -> float:
    """Return trace / d, of a matrix [d, d] or of its diagonal [d]."""
    trace = float(array.load().sum()) if array.ndim == 1 else survey(array).trace
    return trace / array.shape[0]


def _steps(bounds: Bounds, damping: Damping | None, mode: DampingMode) -> str:
    """Return what is done to each factor, in order, as the report's heading."""
    steps = ["symmetrise"]
    if damping is not None:
        steps.append(f"add damping {worded(damping)} in {mode} mode")
    relations = {
        "eigenvalues >=": bounds.min_eigenvalue,
        "eigenvalues <=": bounds.max_eigenvalue,
        "condition <=": bounds.max_condition,
    }
    limits = [f"{words} {bound:g}" for words, bound in relations.items() if bound is not None]
    if limits:
        steps.append(f"clamp to {' and '.join(limits)}")
    return ", ".join(steps)


def _unchanged(
    snapshot: Snapshot, weights: list[str], others: list[str], verb: str
) -> dict[str, list[str]]:
    """Return the names of the arrays that were not regularised, by what became of them and why.

    `verb` says what became of `weights` and `others`.
    """
    derived = [entry.name for entry in snapshot.arrays if entry in snapshot.applied]
    auxiliary = [entry.name for entry in snapshot.auxiliary]
    return {
        f"{verb}, as probably weights": weights,
        f"{verb}, as not factors or not selected": others,
        "passed over, as derived from the factors": derived,
        "passed over, as not the layout's factors": auxiliary,
    }


def _on_unchanged(source: str, names_by_fate: Mapping[str, Sequence[str]]) -> list[Remark]:
    """Return a record for each array that was not regularised, and a note for each reason."""
    remarks: list[Remark] = []
    for fate, names in names_by_fate.items():
        if names:
            remarks += [Skipped(source, name, f"it was {fate}.") for name in names]
            text = f"{count(len(names), 'array')} {fate}: {some(names, 3)}."
            remarks.append(Message("note", text))
    return remarks


def _on_out_of_date(factors: Sequence[Factor], rows: Sequence[Row]) -> list[Remark]:
    """Return a warning that names the arrays derived from a factor which `rows` say changed."""
    altered = {row["name"] for row in rows if row["relative_change"]}
    stale = []
    for entry, layer, _ in factors:
        if entry.name not in altered:
            continue
        for axis in layer.axes:
            if axis.covariance is entry:
                stale += [derived.name for derived in axis.derived]
        if layer.corrected:
            stale.append(layer.corrected.name)
    if not stale:
        return []
    text = f"the changed factors leave {some(dict.fromkeys(stale))} out of date."
    return [Message("warning", f"{text} Have the library derive each anew.")]
