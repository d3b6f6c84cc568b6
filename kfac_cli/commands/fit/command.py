"""`fit-update`: opens a gradient, its update and their layer, and says what was applied."""

import math

from kfac_cli.commands.fit import report
from kfac_cli.commands.fit.options import FitOptions
from kfac_cli.commands.transform.layers import ekfac_operands, kfac_operands, layer_of, lone_matrix
from kfac_cli.commands.transform.operands import (
    acted_on,
    require_corrected_fit,
    require_gradient_fit,
)
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.model.arrays import Floats, LazyArray
from kfac_cli.model.damping import NO_DAMPING
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.algebra import swapped
from kfac_cli.numerics.finite import load_finite
from kfac_cli.numerics.fitting.identify import Operands, Pair, identify
from kfac_cli.numerics.spectra.preconditioning import Acts
from kfac_cli.options.config_file import load_config
from kfac_cli.options.unapplied import warn_of_unapplied
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.sources.factors import only_layer
from kfac_cli.sources.opening import Source, Sources, described
from kfac_cli.text import dims

# How many float64 copies of the gradient the work holds at its peak.
COPIES = 14


def fit_update(
    grad: Source,
    update: Source,
    layer_or_a: Source,
    g: Source | None,
    options: FitOptions,
    runtime: Runtime,
) -> Result:
    """Fit update = scale * (damped layer)^exponent applied to `grad`, and return the one row.

    `layer_or_a` is a source with one layer or one square matrix or, if `g` is given, A.
    """
    config = load_config(options.config)
    with Sources(options.raw, config) as opened:
        snapshots = [opened.one(grad, "grad"), opened.one(update, "update")]
        if g is None:
            snapshots.append(opened.one(layer_or_a, "layer"))
        else:
            snapshots += [opened.one(layer_or_a, "a"), opened.one(g, "g")]
        gradient = snapshots[0].single().array
        applied = snapshots[1].single().array
        remarks = described(snapshots) + warn_of_unapplied(config, options, runtime)
        operands, notes = _operands(snapshots[2:])
        acts = _require_fit(gradient, operands, options.transpose)
        _require_fit(applied, operands, options.transpose)
        if applied.size != gradient.size or (acts and applied.shape != gradient.shape):
            raise DimensionMismatchError(
                f"{applied.label} is {dims(applied.shape)}, but {gradient.label} is "
                f"{dims(gradient.shape)}. An update has the shape of its gradient."
            )
        before = _by_group(gradient, operands, acts, options.transpose)
        after = _by_group(applied, operands, acts, options.transpose)
        if not before.any():
            raise InvalidParameterError(
                f"{gradient.label} is zero, so its update shows nothing. Save another gradient."
            )
        identified = None
        if after.any():
            pair = Pair(before, after, gradient.dtype, applied.dtype)
            identified = identify(pair, operands, options.precision)
    arrays = [gradient, applied, *operands.arrays]
    return report.result(identified, arrays, acts, options, remarks + notes)


def _operands(snapshots: list[Snapshot]) -> tuple[Operands, list[Remark]]:
    """Return all the curvature in one source, or in those of A and G, and notes on it."""
    if len(snapshots) == 2:
        a, g = kfac_operands(layer_of(*snapshots))
        return Operands(a, g), []
    if matrix := lone_matrix(snapshots[0]):
        return Operands(matrix), []
    layer = only_layer(snapshots[0])
    operands = Operands()
    if len(layer.sides) == 2:
        a, g = kfac_operands(layer)
        operands = Operands(a, g)
    has_bases = all(axis.eigenvectors or axis.diagonal for axis in layer.axes)
    notes: list[Remark] = []
    if operands.a is None or (layer.corrected and has_bases):
        operands = operands._replace(ekfac=tuple(ekfac_operands(layer, NO_DAMPING)))
        if layer.unscaled:
            text = (
                f"the corrected eigenvalues of {layer.name} are a sum whose count is missing, so "
                "EK-FAC's damping and scale are those of that sum."
            )
            notes.append(Message("note", text))
    elif layer.corrected:
        notes.append(Message("note", f"{layer.name} lacks a basis, so EK-FAC was not tried."))
    return operands, notes


def _require_fit(array: LazyArray, operands: Operands, transpose: bool) -> Acts | None:
    """Refuse a gradient or an update that does not fit. Return where a lone matrix acts on it."""
    if operands.a is not None:
        if operands.g is None:
            return acted_on(array, operands.a, transpose)
        require_gradient_fit(array, operands.a, operands.g, transpose)
    if operands.ekfac:
        qa, qg, corrected = operands.ekfac
        require_gradient_fit(array, qa, qg, transpose)
        require_corrected_fit(corrected, array, qa, qg)
    return None


def _by_group(array: LazyArray, operands: Operands, acts: Acts | None, transpose: bool) -> Floats:
    """Return a gradient or an update as [groups, out, in], with a lone matrix's axis last."""
    values = load_finite(array, COPIES)
    if acts:
        return acts.as_rows(values)[None]
    of_a, of_g = operands.arrays[:2]
    groups = math.prod(of_g.shape[:-2])
    if transpose:
        values = swapped(values, groups)
    return values.reshape(groups, of_g.shape[-1], of_a.shape[-1])
