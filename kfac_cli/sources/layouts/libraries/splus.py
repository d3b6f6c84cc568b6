"""SPlus, the original and pytorch_optimizer's: `state/<i>/{sides,q_sides}/<axis>`."""

from collections.abc import Iterator

from kfac_cli.model.laws import Laws
from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import numbered, whole_number
from kfac_cli.sources.layouts.optimiser import Parameter, optimisers_with, parameters
from kfac_cli.sources.layouts.reader import LayoutReader

LIBRARY = Library("SPlus", "the sides as stored; q_sides holds eigenvectors")
LAWS = Laws(equal_traces=True)


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser in which some parameter has a side and its basis."""
    return optimisers_with(tree, lambda state: bool(_sides(state)))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each matrix. Other parameters have no sides."""
    every = parameters(reader, reader.root)
    layers = []
    for parameter in every:
        state = parameter.state
        axes = [
            Axis(reader.square(side), eigenvectors=reader.square(state["q_sides"][side.key]))
            for side in _sides(state)
        ]
        schedule = _schedule(parameter, len(every))
        layers.append(parameter.layer(state, axes, schedule=schedule, laws=LAWS))
    return LIBRARY, layers


def _sides(state: Node) -> list[Node]:
    """Return a parameter's factors. An axis that is too wide has None in place of one."""
    if not state["q_sides"]:
        return []
    return [side for side in numbered(state["sides"]) if side.content]


def _schedule(parameter: Parameter, parameter_count: int) -> RefreshSchedule:
    """Return the schedule. The original counts by parameter, and pytorch_optimizer by group."""
    group = parameter.group
    own_step = parameter.state["step"]
    return RefreshSchedule(
        lags=True,
        step=whole_number(own_step or group["step"]),
        period=whole_number(group["inverse_every"] or group["inverse_steps"]),
        start=1,
        decay=(group["b2"] or group["betas/1"]).number,
        epsilon=group["eps"].number,
        shared_by=1 if own_step else parameter_count,
    )
