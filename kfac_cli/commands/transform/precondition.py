"""`precondition`: the K-FAC update of one layer's gradient."""

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.commands.transform import preconditioning
from kfac_cli.commands.transform.options import PreconditionOptions
from kfac_cli.errors import InvalidParameterError, SourceError
from kfac_cli.measuring.curvature import (
    is_corrected,
    mode_formulas,
    on_relative,
    other_curvature,
    require_compatible,
    scale_problem,
)
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Axis, Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import narrow
from kfac_cli.numerics.spectra.preconditioning import Update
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
from kfac_cli.text import dims, some

COLUMNS = (
    Column("damping_a", "damping on A"),
    Column("damping_g", "damping on G"),
    Column("gradient_norm", "gradient norm"),
    Column("update_norm", "update norm"),
    Column("cosine", "cosine"),
)


def precondition(
    grad: str, layer_or_a: str, g: str | None, options: PreconditionOptions, runtime: Runtime
) -> Result:
    """Write G^-1 @ grad @ A^-1, or EK-FAC's update, and return a row that holds it against `grad`.

    `layer_or_a` is a source with one layer or, if `g` is given, the address of A.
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
        layer = only_layer(snapshots[1]) if g is None else _layer_of(snapshots[1], snapshots[2])
        writer = Writer(options, ["result"], snapshots)
        corrected = is_corrected(layer, options.curvature, options.damping_mode)
        # A layer that lacks the EK-FAC that was asked for goes this way too, to be refused.
        if corrected or options.curvature is Curvature.EKFAC:
            mode = DampingMode.EXACT
            operands = _ekfac_operands(layer, damping)
            qa, qg, eigenvalues = operands
            update = preconditioning.precondition_corrected(
                gradient, qa, qg, eigenvalues, damping, options.transpose
            )
            heading = [f"QG ((QG^T grad QA) / (lam + L)) QA^T, L = {worded(damping)}"]
        else:
            mode = options.damping_mode or layer.mode
            operands = _kfac_operands(layer)
            factor_a, factor_g = operands
            update = preconditioning.precondition(
                gradient, factor_a, factor_g, damping, mode, options.precision, options.transpose
            )
            heading = ["G^-1 @ grad @ A^-1", *mode_formulas([mode], damping)]
            if options.curvature is None:
                remarks += other_curvature([layer])

    inputs = [gradient, *operands]
    saved = narrow(update.update, written_type(options, inputs), "the update")
    heading += [f"{array.label}: {dims(array.shape)} {array.dtype}" for array in inputs]
    heading.append(f"result: {dims(saved.shape)} {saved.dtype}")
    parameters: Row = {**as_parameters(damping), "damping_mode": mode}
    if options.transpose:
        parameters["transpose"] = True
    if corrected:
        parameters["curvature"] = "ekfac"
    result = Result("precondition", COLUMNS, parameters, [_row(update, mode)], remarks, heading)
    return writer.save(result, {"result": saved})


def _row(update: Update, mode: DampingMode) -> Row:
    """Return the damping on each factor, the two norms, and the cosine of the angle between."""
    gradient_norm = frobenius(update.gradient)
    update_norm = frobenius(update.update)
    cosine = None
    if gradient_norm and update_norm:
        # Each is scaled first, since the product of the two may overflow.
        products = (update.gradient / gradient_norm) * (update.update / update_norm)
        cosine = min(float(products.sum()), 1.0)
    # Exact damping is on neither factor, and under pi each group has shifts of its own.
    shifts = None
    if mode is DampingMode.FACTOR or (mode is DampingMode.PI and len(update.shifts) == 1):
        shifts = update.shifts[0]
    return {
        "damping_a": None if shifts is None else shifts.a,
        "damping_g": None if shifts is None else shifts.g,
        "gradient_norm": gradient_norm,
        "update_norm": update_norm,
        "cosine": cosine,
    }


def _layer_of(of_a: Snapshot, of_g: Snapshot) -> Layer:
    """Return the layer whose A and G are the one array of each of two sources."""
    for snapshot in (of_a, of_g):
        if snapshot.named and any(layer.derived for layer in snapshot.layers):
            raise InvalidParameterError(
                f"{snapshot.source} is derived from a factor, and is none. Give its whole layer, "
                f"with {option('curvature', 'ekfac')} for EK-FAC."
            )
    library = of_a.layers[0].library if of_a.layers else None
    return Layer(of_a.source, (Axis(of_a.single(), "A"), Axis(of_g.single(), "G")), library)


def _kfac_operands(layer: Layer) -> list[LazyArray]:
    """Return the layer's A and G."""
    needed = {str(axis.side): axis.covariance for axis in layer.axes}
    return _require_all(needed, layer, Curvature.KFAC)


def _ekfac_operands(layer: Layer, damping: Damping) -> list[LazyArray]:
    """Return the layer's QA, QG and corrected eigenvalues. A diagonal A stands for its basis."""
    if problem := scale_problem(layer, damping):
        raise SourceError(problem)
    needed = {f"Q{axis.side}": axis.eigenvectors or axis.diagonal for axis in layer.axes}
    needed["corrected_eigenvalues"] = layer.corrected
    return _require_all(needed, layer, Curvature.EKFAC)


def _require_all(
    needed: dict[str, Entry | None], layer: Layer, curvature: Curvature
) -> list[LazyArray]:
    """Return the arrays of `needed`, or raise an error that names those which `layer` lacks."""
    if lacking := [name for name, entry in needed.items() if entry is None]:
        raise SourceError(
            f"{layer.name} has no {some(lacking)}, which "
            f"{option('curvature', str(curvature))} needs."
        )
    return [entry.array for entry in needed.values() if entry]
