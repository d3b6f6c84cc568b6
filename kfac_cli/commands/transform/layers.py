"""The arrays that stand for the layer in `precondition` and `fit-update`."""

from kfac_cli.choices import Curvature
from kfac_cli.errors import InvalidParameterError, SourceError
from kfac_cli.measuring.curvature import scale_problem
from kfac_cli.model.arrays import LazyArray, is_square
from kfac_cli.model.damping import Damping
from kfac_cli.model.layer import Axis, Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.spelling import option
from kfac_cli.text import some


def lone_matrix(snapshot: Snapshot) -> LazyArray | None:
    """Return the square matrix [n, n] that is all that a source holds, if it is so."""
    if len(snapshot.subjects) != 1:
        return None
    array = snapshot.single().array
    if array.ndim != 2 or not is_square(array.shape):
        return None
    _require_underived(snapshot)
    return array


def layer_of(of_a: Snapshot, of_g: Snapshot) -> Layer:
    """Return the layer whose A and G are the one array of each of two sources."""
    _require_underived(of_a)
    _require_underived(of_g)
    library = of_a.layers[0].library if of_a.layers else None
    return Layer(of_a.source, (Axis(of_a.single(), "A"), Axis(of_g.single(), "G")), library)


def kfac_operands(layer: Layer) -> list[LazyArray]:
    """Return the layer's A and G."""
    needed = {str(axis.side): axis.covariance for axis in layer.axes}
    return _require_all(needed, layer, Curvature.KFAC)


def ekfac_operands(layer: Layer, damping: Damping) -> list[LazyArray]:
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


def _require_underived(snapshot: Snapshot) -> None:
    """Refuse a source that names a basis, a root or the like where a factor is needed."""
    if snapshot.named and any(layer.derived for layer in snapshot.layers):
        raise InvalidParameterError(
            f"{snapshot.source} is derived from a factor, and is none. Give its whole layer, "
            f"with {option('curvature', 'ekfac')} for EK-FAC."
        )
