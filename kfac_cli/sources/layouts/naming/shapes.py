"""Which of a model's parameters a state can belong to, by its shape alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul

from kfac_cli.model.arrays import Shape

# For each parameter group, the shape of each member's state. It is None where it is unknown.
GroupShapes = Sequence[Sequence[Shape | None]]
# The shape of each of a model's parameters, by its name.
ModelShapes = dict[str, Shape]
# A name for each member of each group in turn, or None where it is in doubt.
Names = list[str | None]


def fitting_shapes(model: ModelShapes, groups: GroupShapes) -> dict[Shape, set[Shape]]:
    """Return, for each shape of a state, the shapes of the parameters that it can belong to.

    An optimiser may merge neighbouring axes, which only drops some of a shape's running products.
    So [8, 27], whose products are 8 and 216, fits [8, 3, 3, 3], whose are 8, 24, 72 and 216.
    """
    states = set(known_shapes(groups))
    # An axis of length 1 is the first that merging would remove.
    keeps_axes = any(len(state) > 1 and 1 in state for state in states)
    if keeps_axes and states <= set(model.values()):
        return {state: {state} for state in states}

    by_size: dict[int, set[Shape]] = defaultdict(set)
    for shape in model.values():
        by_size[math.prod(shape)].add(shape)

    fitting = {}
    for state in states:
        needed = _running_products(state)
        same_size = by_size[math.prod(state)]
        fitting[state] = {shape for shape in same_size if needed <= _running_products(shape)}
    return fitting


def known_shapes(groups: GroupShapes) -> Iterable[Shape]:
    """Yield the shape of each state that has one."""
    for group in groups:
        yield from (shape for shape in group if shape is not None)


def agreed(namings: Sequence[Names]) -> Names:
    """Return for each state the name that all `namings` give it, or None if they differ."""
    return [names[0] if len(set(names)) == 1 else None for names in zip(*namings, strict=True)]


def _running_products(shape: Shape) -> set[int]:
    return {1, *accumulate(shape, mul)}
