"""Names the states of an optimiser whose model was saved in its own order.

A group lists its parameters in a known order, though it may skip some. So each state has an
earliest and a latest parameter that it can belong to, and it is named where the two are the same.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from kfac_cli.model.arrays import Shape
from kfac_cli.sources.layouts.naming.shapes import (
    GroupShapes,
    ModelShapes,
    Names,
    agreed,
    fitting_shapes,
    known_shapes,
)

# A name that one round settles may settle more in the next. Real optimisers need two or three
# rounds, and a limit keeps the time near-linear. Stopping early only leaves states unnamed.
MOST_ROUNDS = 8


def names_by_order(model: ModelShapes, groups: GroupShapes) -> Names | None:
    """Return the names of the states, or None if the groups cannot be in a known order.

    That is the order of `model`, or else by falling shape, as KellerJordan's Muon sorts its
    matrices. Where both are possible, a name counts only if both give it.
    """
    in_model_order = list(model)
    namings = [_settle(model, groups, [in_model_order] * len(groups))]
    if any(_may_be_sorted(group) for group in groups):
        by_shape = sorted(model, key=model.__getitem__, reverse=True)
        orders = [by_shape if _may_be_sorted(group) else in_model_order for group in groups]
        namings.append(_settle(model, groups, orders))
    possible = [names for names in namings if names is not None]
    return agreed(possible) if possible else None


def names_by_shape(model: ModelShapes, groups: GroupShapes) -> Names | None:
    """Return the names that hold in any order, or None if two states need the same parameter."""
    fitting = fitting_shapes(model, groups)
    by_shape: dict[Shape, list[str]] = defaultdict(list)
    for name, shape in model.items():
        by_shape[shape].append(name)

    only_name: dict[Shape | None, str] = {}
    for state, shapes in fitting.items():
        candidates = [name for shape in shapes for name in by_shape[shape]]
        if len(candidates) == 1:
            only_name[state] = candidates[0]
    names = [only_name.get(state) for group in groups for state in group]
    return None if has_duplicates(names) else names


def has_duplicates(names: Names) -> bool:
    """Return whether two states have the same name."""
    given = [name for name in names if name is not None]
    return len(set(given)) < len(given)


def _may_be_sorted(group: Sequence[Shape | None]) -> bool:
    """Return whether `group` has only matrices or higher, whose shapes never rise."""
    shapes = list(known_shapes([group]))
    if not shapes or any(len(shape) < 2 for shape in shapes):
        return False
    return all(first >= second for first, second in pairwise(shapes))


def _settle(model: ModelShapes, groups: GroupShapes, orders: Sequence[list[str]]) -> Names | None:
    """Return the names if each group keeps its item of `orders`, or None if that is impossible."""
    fitting = fitting_shapes(model, groups)
    by_group: list[Names] = [[None] * len(group) for group in groups]
    settled: set[str] = set()
    names: Names = []
    for _ in range(MOST_ROUNDS):
        # Many groups share one order, and so one index of it.
        distinct = {id(order): order for order in orders}
        indexes = {key: _Index(model, order, fitting, settled) for key, order in distinct.items()}
        for group, group_names, order in zip(groups, by_group, orders, strict=True):
            if not indexes[id(order)].narrow(group, group_names):
                return None
        names = [name for group_names in by_group for name in group_names]
        if has_duplicates(names):
            return None
        count_before = len(settled)
        settled = {name for name in names if name is not None}
        if len(settled) == count_before:
            break
    return names


class _Index:
    """The positions in one order of the parameters that are not yet `settled`."""

    def __init__(
        self,
        model: ModelShapes,
        order: list[str],
        fitting: dict[Shape, set[Shape]],
        settled: set[str],
    ) -> None:
        self.order = order
        self.positions = {name: position for position, name in enumerate(order)}
        free = [position for position, name in enumerate(order) if name not in settled]
        by_shape: dict[Shape, list[int]] = defaultdict(list)
        for position in free:
            by_shape[model[order[position]]].append(position)
        # For each shape of a state, the rising positions that it fits. An unknown shape fits all.
        self.free: dict[Shape | None, list[int]] = {None: free}
        for state, shapes in fitting.items():
            self.free[state] = sorted(position for shape in shapes for position in by_shape[shape])

    def narrow(self, group: Sequence[Shape | None], names: Names) -> bool:
        """Fill in those `names` of `group` that the order settles. Return whether it can hold."""
        candidates = [
            self.free[state] if name is None else [self.positions[name]]
            for state, name in zip(group, names, strict=True)
        ]
        earliest = []
        position = -1
        for positions in candidates:
            following = bisect_right(positions, position)
            if following == len(positions):
                return False
            position = positions[following]
            earliest.append(position)

        position = len(self.order)
        for member in reversed(range(len(group))):
            positions = candidates[member]
            position = positions[bisect_left(positions, position) - 1]
            if position == earliest[member]:
                names[member] = self.order[position]
        return True
