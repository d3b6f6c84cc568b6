"""`precondition`: the K-FAC update of one layer's gradient."""

from typing import NamedTuple

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.commands.transform import preconditioning
from kfac_cli.commands.transform.layers import ekfac_operands, kfac_operands, layer_of, lone_matrix
from kfac_cli.commands.transform.operands import acted_on
from kfac_cli.commands.transform.options import PreconditionOptions
from kfac_cli.errors import InvalidParameterError
from kfac_cli.measuring.curvature import (
    is_corrected,
    mode_formulas,
    on_relative,
    other_curvature,
    require_compatible,
)
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Layer
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import narrow
from kfac_cli.numerics.spectra.preconditioning import Acts, Update
from kfac_cli.options.config_file import load_config
from kfac_cli.options.damping import as_parameters, worded
from kfac_cli.options.unapplied import warn_of_unapplied
from kfac_cli.output.writer import Writer, written_type
from kfac_cli.report.content import Column, Row
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.sources.factors import only_layer
from kfac_cli.sources.opening import Sources, described
from kfac_cli.spelling import option
from kfac_cli.text import dims

COLUMNS = (
    Column("damping_a", "damping on A"),
    Column("damping_g", "damping on G"),
    Column("gradient_norm", "gradient norm"),
    Column("update_norm", "update norm"),
    Column("cosine", "cosine"),
)


class Applied(NamedTuple):
    """An update, and how it was made."""

    update: Update
    mode: DampingMode
    operands: list[LazyArray]
    formulas: list[str]
    damping_a: float | None = None
    damping_g: float | None = None
    is_corrected: bool = False


def precondition(
    grad: str, layer_or_a: str, g: str | None, options: PreconditionOptions, runtime: Runtime
) -> Result:
    """Write G^-1 @ grad @ A^-1, or EK-FAC's update, and return a row that holds it against `grad`.

    `layer_or_a` is a source with one layer or one square matrix or, if `g` is given, A.
    """
    damping = options.given_damping()
    if damping is None:
        damping = NO_DAMPING
    require_compatible(options.curvature, options.damping_mode)
    config = load_config(options.config)
    with Sources(options.raw, config) as opened:
        snapshots = [opened.one(source) for source in (grad, layer_or_a, g) if source is not None]
        gradient = snapshots[0].single().array
        remarks = described(snapshots) + on_relative(snapshots, damping)
        remarks += warn_of_unapplied(config, options, runtime)
        matrix = lone_matrix(snapshots[1]) if g is None else None
        if matrix:
            writer = Writer(options, ["result"], snapshots)
            applied = _by_matrix(gradient, matrix, damping, options)
        else:
            layer = only_layer(snapshots[1]) if g is None else layer_of(snapshots[1], snapshots[2])
            writer = Writer(options, ["result"], snapshots)
            applied = _by_layer(gradient, layer, damping, options)
            if options.curvature is None and not applied.is_corrected:
                remarks += other_curvature([layer])

    inputs = [gradient, *applied.operands]
    saved = narrow(applied.update.update, written_type(options, inputs), "the update")
    heading = [*applied.formulas]
    heading += [f"{array.label}: {dims(array.shape)} {array.dtype}" for array in inputs]
    heading.append(f"result: {dims(saved.shape)} {saved.dtype}")
    parameters: Row = {**as_parameters(damping), "damping_mode": applied.mode}
    if options.transpose:
        parameters["transpose"] = True
    if applied.is_corrected:
        parameters["curvature"] = "ekfac"
    result = Result("precondition", COLUMNS, parameters, [_row(applied)], remarks, heading)
    return writer.save(result, {"result": saved})


def _by_layer(
    gradient: LazyArray, layer: Layer, damping: Damping, options: PreconditionOptions
) -> Applied:
    """Apply the inverse of the curvature of `layer` that the options choose."""
    corrected = is_corrected(layer, options.curvature, options.damping_mode)
    # A layer that lacks the EK-FAC that was asked for goes this way too, to be refused.
    if corrected or options.curvature is Curvature.EKFAC:
        operands = ekfac_operands(layer, damping)
        qa, qg, eigenvalues = operands
        update = preconditioning.precondition_corrected(
            gradient, qa, qg, eigenvalues, damping, options.transpose
        )
        formulas = [f"QG ((QG^T grad QA) / (lam + L)) QA^T, L = {worded(damping)}"]
        return Applied(update, DampingMode.EXACT, operands, formulas, is_corrected=True)
    mode = options.damping_mode or layer.mode
    operands = kfac_operands(layer)
    factor_a, factor_g = operands
    update = preconditioning.precondition(
        gradient, factor_a, factor_g, damping, mode, options.precision, options.transpose
    )
    formulas = ["G^-1 @ grad @ A^-1", *mode_formulas([mode], damping)]
    # Exact damping is on neither factor, and under pi each group has shifts of its own.
    if mode is DampingMode.EXACT or (mode is DampingMode.PI and len(update.shifts) > 1):
        return Applied(update, mode, operands, formulas)
    shifts = update.shifts[0]
    return Applied(update, mode, operands, formulas, shifts.a, shifts.g)


def _by_matrix(
    gradient: LazyArray, matrix: LazyArray, damping: Damping, options: PreconditionOptions
) -> Applied:
    """Apply the inverse of one `matrix` that stands for the layer."""
    if options.curvature is Curvature.EKFAC:
        raise InvalidParameterError(
            f"{matrix.label} is one matrix, and {option('curvature', 'ekfac')} needs a layer with "
            "corrected eigenvalues."
        )
    preconditioning.require_factor_mode(matrix, options.damping_mode)
    acts = acted_on(gradient, matrix, options.transpose)
    update = preconditioning.precondition_single(gradient, matrix, acts, damping, options.precision)
    is_first = acts is Acts.FIRST
    formula = "(H + L I)^-1 @ grad" if is_first else "grad @ (H + L I)^-1"
    applied = Applied(update, DampingMode.FACTOR, [matrix], [f"{formula}, L = {worded(damping)}"])
    # It stands for A where it acts on the weight's inputs, and otherwise for G.
    if is_first == options.transpose:
        return applied._replace(damping_a=update.shifts[0].a)
    return applied._replace(damping_g=update.shifts[0].a)


def _row(applied: Applied) -> Row:
    """Return the damping on each factor, the two norms, and the cosine of the angle between."""
    update = applied.update
    gradient_norm = frobenius(update.gradient)
    update_norm = frobenius(update.update)
    cosine = None
    if gradient_norm and update_norm:
        # Each is scaled first, since the product of the two may overflow.
        products = (update.gradient / gradient_norm) * (update.update / update_norm)
        cosine = min(float(products.sum()), 1.0)
    return {
        "damping_a": applied.damping_a,
        "damping_g": applied.damping_g,
        "gradient_norm": gradient_norm,
        "update_norm": update_norm,
        "cosine": cosine,
    }
