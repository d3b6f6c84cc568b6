"""Sees that a few of a model's weights were resized after its optimiser's state was made.

A state that fits no weight may belong to something outside the model, such as a loss's own
parameters. That is ruled out only where the optimiser has just as many parameters as the model, at
least half of them fit, and each of the rest differs from a weight that is left along one axis.
"""

from collections import Counter

from kfac_cli.model.arrays import Shape
from kfac_cli.sources.layouts.naming.shapes import GroupShapes, ModelShapes, known_shapes

# One shape in common may be chance.
LEAST_FITTING = 2


def before_resizing(model: ModelShapes, groups: GroupShapes, ordered: bool) -> ModelShapes | None:
    """Return the shapes that `model` had when the states were made, or None if it has them still.

    It is None too if they are in doubt. `ordered` says that `model` is in its own order.
    """
    states = [state for group in groups for state in group]
    spare_states = Counter(known_shapes(groups)) - Counter(model.values())
    spare = spare_states.total()
    if len(states) != len(model) or not spare or len(model) - spare < max(spare, LEAST_FITTING):
        return None
    if ordered and len(groups) == 1:
        pairs = zip(model.items(), states, strict=True)
        changed = {name: state for (name, shape), state in pairs if state and state != shape}
    else:
        changed = _paired_by_shape(model, groups, spare_states)
    if Counter(changed.values()) != spare_states:
        return None
    if not all(_differ_in_one_axis(model[name], state) for name, state in changed.items()):
        return None
    return model | changed


def _paired_by_shape(
    model: ModelShapes, groups: GroupShapes, spare_states: Counter[Shape]
) -> ModelShapes:
    """Return, for each weight that no state fits, the one spare shape that it can have had."""
    fitted = set(known_shapes(groups))
    changed = {}
    for name, shape in model.items():
        if shape not in fitted:
            earlier = [state for state in spare_states if _differ_in_one_axis(shape, state)]
            if len(earlier) == 1:
                changed[name] = earlier[0]
    return changed


def _differ_in_one_axis(first: Shape, second: Shape) -> bool:
    if len(first) != len(second):
        return False
    return sum(a != b for a, b in zip(first, second, strict=True)) == 1
