"""NVIDIA's Emerging-Optimizers SOAP: `state/<i>/{L,R,Q_L,Q_R,eigvals_L,eigvals_R,exp_avg_sq}`.

KL-SOAP and REKLS save the same keys, and the switch between them is not saved. So it has no laws.
"""

from collections.abc import Iterator

from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import whole_number
from kfac_cli.sources.layouts.optimiser import optimisers_with, parameters
from kfac_cli.sources.layouts.reader import LayoutReader

LIBRARY = Library("Emerging-Optimizers", "SOAP's L and R as stored; Q_L and Q_R hold eigenvectors")
FACTORS = "L", "R"


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser in which some parameter has both factors and their bases."""
    return optimisers_with(tree, _has_curvature)


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each parameter that has curvature."""
    layers = []
    for parameter in parameters(reader, reader.root):
        state = parameter.state
        if not _has_curvature(state):
            continue
        axes = [_axis(reader, state, factor) for factor in FACTORS]
        corrected = reader.take(state["exp_avg_sq"])
        layers.append(parameter.layer(state, axes, corrected=corrected, schedule=_schedule(state)))
    return LIBRARY, layers


def _has_curvature(state: Node) -> bool:
    """Return whether `state` is SOAP's. Tensor-parallel REKLS keeps slices, and no bases."""
    return all(state[factor].content and state[f"Q_{factor}"].content for factor in FACTORS)


def _axis(reader: LayoutReader, state: Node, factor: str) -> Axis:
    return Axis(
        reader.square(state[factor]),
        eigenvectors=reader.square(state[f"Q_{factor}"]),
        eigenvalues=reader.take(state[f"eigvals_{factor}"]),
    )


def _schedule(state: Node) -> RefreshSchedule:
    """Return the schedule: a QR step at every update, whose eigenvalues are diag(Q^T L Q).

    Versions that save no eigenvalues have a period, which they do not save either.
    """
    period = 1 if state["eigvals_L"] else None
    step = whole_number(state["step"])
    return RefreshSchedule(lags=True, step=step, period=period, start=1, iterative=True)
