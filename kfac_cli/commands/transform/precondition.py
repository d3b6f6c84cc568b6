"""`precondition`: the K-FAC update of one layer's gradient."""

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.commands.transform import preconditioning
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
from kfac_cli.model.damping import Damping
from kfac_cli.model.layer import Axis, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import narrow
from kfac_cli.options.damping import as_parameters, worded
from kfac_cli.output.writer import Output, Writer
from kfac_cli.report.content import Column, Row
from kfac_cli.report.result import Result
from kfac_cli.sources.factors import only_layer
from kfac_cli.sources.opening import Sources, described
from kfac_cli.sources.selection import Selection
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
    texts: list[str],
    damping: Damping,
    mode: DampingMode | None,
    curvature: Curvature | None,
    transpose: bool,
    selection: Selection,
    output: Output,
) -> Result:
    """`texts` are the gradient, then a layer or its A and G."""
    require_compatible(curvature, mode)
    with Sources(selection.raw, selection.config) as opened:
        snapshots = [opened.one(text) for text in texts]
        gradient, remarks = (
            snapshots[0].single().array,
            described(snapshots) + on_relative(snapshots, damping),
        )
        layer = _given(*snapshots[1:]) if texts[2:] else only_layer(snapshots[1])
        writer = Writer(output, ["result"], snapshots)
        corrected = is_corrected(layer, curvature, mode)
        arrays = (
            gradient,
            *_operands(
                layer, Curvature.EKFAC if corrected else curvature or Curvature.KFAC, damping
            ),
        )
        if corrected:
            mode, heading = (
                DampingMode.EXACT,
                [f"QG ((QG^T grad QA) / (lam + L)) QA^T, L = {worded(damping)}"],
            )
            made = preconditioning.precondition_corrected(
                gradient, arrays[1], arrays[2], arrays[3], damping, transpose
            )
        else:
            mode, remarks = mode or layer.mode, remarks + other_curvature([layer] * (not curvature))
            heading = ["G^-1 @ grad @ A^-1", *mode_formulas([mode], damping)]
            made = preconditioning.precondition(
                gradient, arrays[1], arrays[2], damping, mode, selection.precision, transpose
            )
    values, update, shifts = made
    saved = narrow(update, output.result_type(arrays), "the update")
    heading += [f"{x.label}: {dims(x.shape)} {x.dtype}" for x in arrays]
    heading.append(f"result: {dims(saved.shape)} {saved.dtype}")
    one_pair = mode is DampingMode.FACTOR or (mode is DampingMode.PI and len(shifts) == 1)
    norms = frobenius(values), frobenius(update)
    cosine = float(((values / norms[0]) * (update / norms[1])).sum()) if all(norms) else None
    row = {
        "damping_a": shifts[0].a if one_pair else None,
        "damping_g": shifts[0].g if one_pair else None,
        "gradient_norm": norms[0],
        "update_norm": norms[1],
        "cosine": None if cosine is None else min(cosine, 1.0),
    }
    parameters: Row = {**as_parameters(damping), "damping_mode": mode}
    parameters |= {"transpose": True} if transpose else {}
    parameters |= {"curvature": "ekfac"} if corrected else {}
    result = Result("precondition", COLUMNS, parameters, [row], remarks, heading)
    return writer.save(result, {"result": saved})


def _given(of_a: Snapshot, of_g: Snapshot) -> Layer:
    """The layer of two arrays that were named one by one."""
    for snapshot in (of_a, of_g):
        if any(block.derived for block in snapshot.layers) and snapshot.named:
            raise InvalidParameterError(
                f"{snapshot.source} is derived from a factor, and is none. Give its whole layer, "
                f"with {option('curvature', 'ekfac')} for EK-FAC."
            )
    library = next((block.library for block in of_a.layers), None)
    return Layer(of_a.source, (Axis(of_a.single(), "A"), Axis(of_g.single(), "G")), library)


def _operands(layer: Layer, curvature: Curvature, damping: Damping) -> list[LazyArray]:
    held = {str(part.side): part.covariance for part in layer.axes}
    if curvature is Curvature.EKFAC:
        held = {f"Q{x.side}": x.eigenvectors or x.diagonal for x in layer.axes}
        held["corrected_eigenvalues"] = layer.corrected
        if problem := scale_problem(layer, damping):
            raise SourceError(problem)
    if lacking := [name for name, entry in held.items() if not entry]:
        raise SourceError(
            f"{layer.name} has no {some(lacking)}, which "
            f"{option('curvature', str(curvature))} needs."
        )
    return [entry.array for entry in held.values() if entry]
