"""HeavyBall: `state/<i>/<piece>/scale_by_<method>_{GG,Q,exp_avg_sq}_<n>`, for SOAP and PSGD.

LATHER is PSGD with a `Q_basis`, in which it runs Adam. The matrices have a leading axis, so they
are stacks.
"""

import re
from collections.abc import Iterator

from kfac_cli.model.arrays import LazyArray, Shape, is_square
from kfac_cli.model.laws import Laws
from kfac_cli.model.layer import Axis, Layer, Library, Packing
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node, NotNumbers
from kfac_cli.sources.layouts.nodes import numbered, shape_of, whole_number
from kfac_cli.sources.layouts.optimiser import optimisers_with, parameters
from kfac_cli.sources.layouts.reader import LayoutReader

LIBRARY = Library("HeavyBall", "SOAP's GG and Q, or PSGD's triangular Q, as stored")
KEY = re.compile(
    r"(?:scale|update)_by_\w*(?:soap|shampoo|psgd|lather)\w*?"
    r"_(?P<role>GG|Q|Q_basis|Q_cache|exp_avg_sq)_\d+"
)
# The factors of the methods that add plain outer products. The KL methods whiten them first.
PLAIN_FACTORS = re.compile(r"scale_by_(heavy_)?soap(_nadam|_laprop|_ademamix)?_GG_\d+")


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser in which a piece of some parameter has a Q."""
    return optimisers_with(tree, lambda state: any("Q" in _by_role(piece) for piece in state))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each piece of each parameter."""
    every = parameters(reader, reader.root, _parameter_shape)
    layers = []
    for parameter in every:
        schedule = _schedule(parameter.group, len(every))
        for piece in parameter.state:
            nodes = _by_role(piece)
            if "GG" in nodes and "Q" in nodes:
                axes = _soap_axes(reader, nodes["GG"], nodes["Q"])
                laws = _laws(nodes["GG"], parameter.group)
            elif "Q" in nodes and re.search("psgd|lather", nodes["Q"].key):
                bases = nodes.get("Q_basis", Node())
                axes = [_psgd_axis(reader, node, bases[node.key]) for node in numbered(nodes["Q"])]
                laws = Laws()
            else:
                continue
            if "Q_cache" in nodes and not parameter.group["is_cached"].value:
                _mark_unfilled(nodes["Q_cache"])
            corrected = reader.take(nodes["exp_avg_sq"]) if "exp_avg_sq" in nodes else None
            layers.append(
                parameter.layer(piece, axes, corrected=corrected, schedule=schedule, laws=laws)
            )
    return LIBRARY, layers


def _mark_unfilled(cache: Node) -> None:
    """Mark the arrays of the list `cache` as holding no numbers, so that they are only copied.

    They are allocated with `empty_like`, and are first written once refreshes have become rare.
    """
    for node in numbered(cache):
        if isinstance(node.content, LazyArray):
            node.content.name_as(node.label)
            node.content = NotNumbers("an unused cache's uninitialised memory", node.content.read)


def _by_role(piece: Node) -> dict[str, Node]:
    """Return what a piece of a parameter has, by the roles in KEY."""
    nodes = {}
    for node in piece:
        if match := KEY.fullmatch(node.key):
            nodes[match["role"]] = node
    return nodes


def _schedule(group: Node, parameter_count: int) -> RefreshSchedule:
    """Return a schedule with no period, as that is saved as a function, which is never run."""
    step = whole_number(group["step_count"])
    if step:
        step -= 1  # the first call only sets up
    return RefreshSchedule(
        lags=True,
        step=step,
        iterative=True,
        seeded=bool(group["init_factor"].number),
        shared_by=parameter_count,
    )


def _laws(factors: Node, group: Node) -> Laws:
    """Return the laws of the list `factors`.

    The second moment has none: it is debiased by another count of steps than the factors are, and
    some methods give it a beta that changes.
    """
    if not PLAIN_FACTORS.fullmatch(factors.key):
        return Laws()
    return Laws(equal_traces=True, start=group["init_factor"].number or 0.0)


def _soap_axes(reader: LayoutReader, factors: Node, eigenvectors: Node) -> list[Axis]:
    """Return an axis for each item of the list `factors`, with its item of `eigenvectors`."""
    return [
        Axis(reader.matrices(factor), eigenvectors=reader.matrices(eigenvectors[factor.key]))
        for factor in numbered(factors)
    ]


def _psgd_axis(reader: LayoutReader, node: Node, basis: Node) -> Axis:
    """Return the axis for an item of Q: (shape, rows), (None, diagonal), or the array itself.

    `basis` holds the eigenvectors of Q^T Q, which only LATHER keeps.
    """
    shape = shape_of(node) or ()
    packing: Packing
    if node[0].children:
        packing = "rows"
    elif len(shape) == 3 and is_square(shape):
        packing = "square"
    else:
        packing = "diagonal"
    triangle = node if node.content else node[1]
    return Axis(
        eigenvectors=reader.matrices(basis), triangle=reader.take(triangle), packing=packing
    )


def _parameter_shape(state: Node) -> Shape | None:
    """Return the shape of a parameter's momentum, or None if it was split into pieces."""
    pieces = numbered(state)
    if len(pieces) != 1:
        return None
    for node in pieces[0]:
        shape = shape_of(node)
        if shape and "exp_avg" in node.key:
            return shape
    return None
