"""HeavyBall: `state/<i>/<piece>/scale_by_<method>_{GG,Q,exp_avg_sq}_<n>`, for SOAP and PSGD.

Its matrices have a leading axis, so they are stacks.
"""

import re
from collections.abc import Iterator

from kfac_cli.model.arrays import Shape, is_square
from kfac_cli.model.layer import Axis, Layer, Library, Packing
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.optimiser import numbered, parameters, shape_of, states_with
from kfac_cli.sources.layouts.reader import LayoutReader, whole_number

LIBRARY = Library("HeavyBall", "SOAP's GG and Q, or PSGD's triangular Q, as stored")
KEY = re.compile(r"(?:scale|update)_by_(\w*(?:soap|shampoo|psgd)\w*?)_(GG|Q|exp_avg_sq)_\d+")


def find(tree: Node) -> Iterator[Node]:
    return states_with(tree, lambda state: any("Q" in _held(piece) for piece in state))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    blocks = []
    for parameter in parameters(reader, reader.root, _shape):
        # Its first call only sets up. The refresh period is a pickled function, which is not run.
        calls = whole_number(parameter.group["step_count"])
        schedule = RefreshSchedule(True, calls and calls - 1, iterative=True)
        for piece in parameter.state:
            held = _held(piece)
            if "GG" in held and "Q" in held:
                parts = [
                    Axis(reader.matrices(node), eigenvectors=reader.matrices(held["Q"][node.key]))
                    for node in numbered(held["GG"])
                ]
                second = reader.take(held["exp_avg_sq"]) if "exp_avg_sq" in held else None
                blocks.append(parameter.block(piece, parts, corrected=second, schedule=schedule))
            elif "Q" in held and "psgd" in held["Q"].key:
                parts = [_triangle(reader, axis) for axis in numbered(held["Q"])]
                blocks.append(parameter.block(piece, parts, schedule=schedule))
    return LIBRARY, blocks


def _held(piece: Node) -> dict[str, Node]:
    return {found[2]: node for node in piece if (found := KEY.fullmatch(node.key))}


def _triangle(reader: LayoutReader, axis: Node) -> Axis:
    """An axis holds (shape, rows) or (None, diagonal), or else the array itself."""
    shape = shape_of(axis) or ()
    whole: Packing = "square" if len(shape) == 3 and is_square(shape) else "diagonal"
    packing: Packing = "rows" if axis[0].children else whole
    return Axis(triangle=reader.take(axis if axis.content else axis[1]), packing=packing)


def _shape(state: Node) -> Shape | None:
    """A momentum's, which has the parameter's entries unless that was split into pieces."""
    pieces = numbered(state)
    found = (shape_of(node) for piece in pieces for node in piece if "exp_avg" in node.key)
    return next(filter(None, found), None) if len(pieces) == 1 else None
