"""Works out which of a model's parameters each of an optimiser's numbered states belongs to.

A wrong name is worse than none, so a state is named only if the shapes and the order leave it one
parameter. No value is read. The ways of matching are in `naming/`.
"""

import re
from collections.abc import Sequence

from kfac_cli.sources.layouts.models import Model
from kfac_cli.sources.layouts.naming.ordered import names_by_order, names_by_shape
from kfac_cli.sources.layouts.naming.resized import before_resizing
from kfac_cli.sources.layouts.naming.shapes import (
    GroupShapes,
    ModelShapes,
    Names,
    agreed,
    fitting_shapes,
)
from kfac_cli.sources.layouts.naming.unordered import names_by_modules

# transformers trains a layer's experts as stacks [experts, m, n], but saves them one by one.
EXPERT = re.compile(r"(^|\.)experts\.\d+\.")


def identify(models: Sequence[Model], groups: GroupShapes) -> Names:
    """Return a name for each member of `groups` in turn, or None where it is in doubt.

    A state's shape may have neighbouring axes of its parameter merged. Where several of `models`
    fit the optimiser, a name counts only if they all give it.
    """
    in_order = []
    in_any_order = []
    for model in models:
        shapes = model.parameter_shapes()
        # Beside several models, a state that does not fit one is more likely another's.
        if len(models) == 1:
            shapes = before_resizing(shapes, groups, model.ordered) or shapes
        by_shape = names_by_shape(shapes, groups)
        if by_shape is None or not _has_every_shape(shapes, groups):
            continue
        if not model.ordered:
            in_order.append(_filled_in(by_shape, names_by_modules(shapes, groups)))
            continue
        by_order = names_by_order(shapes, groups)
        if by_order is None:
            in_any_order.append(by_shape)
        else:
            in_order.append(by_order)

    namings = in_order or in_any_order
    if not namings:
        return [None] * sum(len(group) for group in groups)
    return agreed(namings)


def _has_every_shape(model: ModelShapes, groups: GroupShapes) -> bool:
    """Return whether each state fits some parameter of `model`, or may be a stack of experts."""
    strangers = [state for state, shapes in fitting_shapes(model, groups).items() if not shapes]
    if not strangers:
        return True
    has_experts = any(EXPERT.search(name) for name in model)
    return has_experts and all(len(state) == 3 for state in strangers)


def _filled_in(names: Names, others: Names | None) -> Names:
    """Return `names`, with the name from `others` wherever it has none."""
    if others is None:
        return names
    return [name or other for name, other in zip(names, others, strict=True)]
