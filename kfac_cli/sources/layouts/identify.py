"""Works out which of a model's parameters each of an optimiser's numbered states belongs to.

Each state starts with every parameter of a fitting shape as a candidate. Candidates are then
struck out by order and by elimination. A state is named only if one candidate is left.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import mul

from kfac_cli.model.arrays import Shape
from kfac_cli.sources.layouts.models import Model
from kfac_cli.sources.layouts.nodes import shape_of

# For each parameter group, the shape of each member's state. It is None where it is unknown.
GroupShapes = Sequence[Sequence[Shape | None]]
# The positions in the model of the parameters that one state may belong to.
Candidates = set[int]


def identify(models: Iterable[Model], groups: GroupShapes) -> list[str | None]:
    """Return a name for each member of `groups` in turn, or None where it is in doubt.

    A state's shape may have neighbouring axes of its parameter merged. Where several of `models`
    fit the optimiser, a name counts only if they all give it.
    """
    namings = []
    for model in models:
        naming = _names_in(model, groups)
        if naming:
            namings.append(naming)
    if not namings:
        return [None] * sum(len(group) for group in groups)
    return [names[0] if len(set(names)) == 1 else None for names in zip(*namings, strict=True)]


def _names_in(model: Model, groups: GroupShapes) -> list[str | None] | None:
    """Return the names as `identify` does for one model, or None if it cannot be the model."""
    names = list(model.arrays)
    by_group = _candidates_by_shape(model, groups)
    # These are the same sets as in `by_group`, and the steps below shrink them in place.
    states = [candidates for group in by_group for candidates in group]

    while True:
        count_before = sum(map(len, states))
        for group in by_group:
            if model.ordered:
                _keep_order(group)
            else:
                _keep_biases_after_weights(group, names)
        if not _strike_out_settled(states):
            return None
        if sum(map(len, states)) == count_before:
            break
    return [names[min(candidates)] if len(candidates) == 1 else None for candidates in states]


def _candidates_by_shape(model: Model, groups: GroupShapes) -> list[list[Candidates]]:
    """Return, for each state of each group, the parameters whose shape it fits.

    Merging neighbouring axes only drops some of a shape's running products. So [8, 27], whose
    products are 8 and 216, fits [8, 3, 3, 3], whose products are 8, 24, 72 and 216.
    """
    products_by_size: dict[int, dict[int, set[int]]] = defaultdict(dict)
    for position, node in enumerate(model.arrays.values()):
        shape = shape_of(node) or ()
        products_by_size[math.prod(shape)][position] = {1, *accumulate(shape, mul)}

    def fitting(state_shape: Shape | None) -> Candidates:
        if state_shape is None:
            return set(range(len(model.arrays)))
        needed = set(accumulate(state_shape, mul))
        same_size = products_by_size[math.prod(state_shape)]
        return {position for position, products in same_size.items() if needed <= products}

    return [[fitting(state_shape) for state_shape in group] for group in groups]


def _keep_order(group: list[Candidates]) -> None:
    """Strike out what breaks the model's order, which a group keeps though it may skip some."""
    earliest = -math.inf
    for candidates in group:
        candidates -= {position for position in candidates if position <= earliest}
        earliest = min(candidates, default=math.inf)
    latest = math.inf
    for candidates in reversed(group):
        candidates -= {position for position in candidates if position >= latest}
        latest = max(candidates, default=-math.inf)


def _keep_biases_after_weights(group: list[Candidates], names: list[str]) -> None:
    """Settle the state after a known weight as that weight's bias, if that is a candidate."""
    for candidates, following in pairwise(group):
        if len(candidates) != 1:
            continue
        name = names[min(candidates)]
        if not name.endswith("weight"):
            continue
        bias_name = name.removesuffix("weight") + "bias"
        bias = {position for position in following if names[position] == bias_name}
        if bias:
            following.intersection_update(bias)


def _strike_out_settled(states: list[Candidates]) -> bool:
    """Strike each parameter that one state is settled on from the others' candidates.

    Return False for a contradiction: a state with no candidate, or two that settled on the same.
    """
    if not all(states):
        return False
    settled = [min(candidates) for candidates in states if len(candidates) == 1]
    distinct = set(settled)
    if len(distinct) < len(settled):
        return False
    for candidates in states:
        if len(candidates) > 1:
            candidates -= distinct
    return True
