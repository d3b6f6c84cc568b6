"""curvlinops: the state dict of a K-FAC or EK-FAC operator, or of the inverse of one."""

from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.model.layer import Axis, Entry, Layer, Library
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.absences import with_absences
from kfac_cli.sources.layouts.nodes import axes_of
from kfac_cli.sources.layouts.reader import CORRECTED, LayoutReader
from kfac_cli.text import join

KEYS = {"A": "input_covariances", "G": "gradient_covariances"}
# Where each side's damping lies, if the two are given as a pair.
DAMPING_POSITIONS = {"A": 0, "G": 1}


def find(tree: Node) -> Iterator[Node]:
    """Yield each operator's state dict, which has a key for the covariances of both sides."""
    for node in tree.holding(KEYS["A"]):
        if node[KEYS["G"]]:
            yield node


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each module that has a factor or eigenvectors."""
    root = reader.root
    # An inverse operator keeps the operator as its `A`.
    is_inverted = root.key == "A" and bool(root.parent["damping"])
    inverse_operator = root.parent if is_inverted else Node()

    layers = []
    for module in _modules(root):
        a = _axis(reader, inverse_operator, module, "A")
        g = _axis(reader, inverse_operator, module, "G")
        layers.append(reader.layer(module, a, g, corrected=_corrected(reader, module)))

    if root[CORRECTED].children:
        # A module of which only the bias is covered has no A, by design.
        with_a = [layer for layer in layers if _has_a(layer)]
        without_a = [layer for layer in layers if not _has_a(layer)]
        layers = with_absences(with_a) + without_a
    return _library(layers, inverse_operator), layers


def _modules(root: Node) -> list[str]:
    """Return the modules' names. A model that is itself one layer has the empty name."""
    modules: set[str] = set()
    for key in KEYS.values():
        modules.update(root[key].leaves())
        modules.update(root[f"{key}_eigenvectors"].leaves())
    return sorted(modules)


def _axis(reader: LayoutReader, inverse_operator: Node, module: str, side: str) -> Axis:
    """Return a module's A or G, with what the operator and its inverse have derived from it."""
    key = KEYS[side]
    # The cache holds the inverse itself, or (eigenvectors, eigenvalues) for exact damping.
    cached = inverse_operator[f"inverse_{key}"][module]
    eigenvectors = reader.root[f"{key}_eigenvectors"][module]
    if not eigenvectors.content:
        eigenvectors = cached[0]
    return Axis(
        reader.square(reader.root[key][module], name=join(module, side)),
        eigenvectors=reader.square(eigenvectors, name=join(module, f"Q{side}")),
        eigenvalues=reader.take(cached[1], name=join(module, f"eigenvalues_{side}")),
        inverse=reader.square(cached, name=join(module, f"inverse_{side}")),
        exponent=-1.0,
        damping=inverse_operator["damping"][DAMPING_POSITIONS[side]].number,
    )


def _corrected(reader: LayoutReader, module: str) -> Entry | None:
    """Return the corrected eigenvalues [out, in] of the module's weight, if it has them."""
    node = reader.root[CORRECTED][module]
    # With the bias apart, there is one array for each parameter, and the weight's is the matrix.
    matrices = [child for child in node if axes_of(child) == 2]
    if matrices:
        node = matrices[0]
    return reader.take(node, name=join(module, CORRECTED))


def _has_a(layer: Layer) -> bool:
    a = layer.axes[0]
    return bool(a.covariance or a.derived)


def _library(layers: list[Layer], inverse_operator: Node) -> Library:
    """Return the library, with the damping of the inverse operator if it records just one."""
    if any(layer.covariances for layer in layers):
        action = "factors as stored, A per sample and G per example"
    else:
        action = "its covariances are empty, as after EKFAC, which keeps only eigenvectors"
    damping = inverse_operator["damping"].number
    if damping is None:
        return Library("curvlinops", action)

    if inverse_operator["use_exact_damping"].value:
        mode = DampingMode.EXACT
    elif inverse_operator["use_heuristic_damping"].value:
        mode = DampingMode.PI
    else:
        mode = DampingMode.FACTOR
    action += f"; it records damping {damping:g} in {mode} mode"
    least_shift = inverse_operator["min_damping"].number or 0.0
    return Library("curvlinops", action, mode, damping, least_shift)
