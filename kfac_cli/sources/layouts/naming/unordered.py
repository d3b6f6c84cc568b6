"""Names the states of an optimiser whose model was saved with its keys sorted, as in safetensors.

Only those parameters are considered that surely have a state, in a group that is known. Their
states are then laid over the tree of modules that the names spell out.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from kfac_cli.model.arrays import Shape
from kfac_cli.sources.layouts.naming.arrangements import arrangements
from kfac_cli.sources.layouts.naming.modules import module_tree
from kfac_cli.sources.layouts.naming.shapes import GroupShapes, ModelShapes, Names, fitting_shapes

# The Hugging Face Trainer has two groups. The second, without weight decay, has the parameters
# with such a name, and those of every LayerNorm whatever its name.
NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.I)
# transformers saves Swin's table under another module than the one that it is trained in.
MOVED = "relative_position_bias_table"


@dataclass
class _Kind:
    """Parameters and states whose shapes fit each other, and none outside."""

    names: list[str] = field(default_factory=list)
    state_counts: Counter[int] = field(default_factory=Counter)  # by group


def names_by_modules(model: ModelShapes, groups: GroupShapes) -> Names | None:
    """Return the names of the states, or None if no order of the modules gives the groups."""
    fitting = fitting_shapes(model, groups)
    kinds = _kinds(model, groups, fitting)
    group_of = _known_groups(model, kinds, len(groups))
    root = module_tree(model, group_of)
    if root is None:
        return None
    member_shapes = {model[name] for name in group_of}

    # The other states are left out, which keeps the order of these.
    numbers: list[list[int]] = [[] for _ in groups]
    slots: list[list[set[Shape]]] = [[] for _ in groups]
    state_count = 0
    for group, states in enumerate(groups):
        for state in states:
            if state is not None and not fitting[state].isdisjoint(member_shapes):
                numbers[group].append(state_count)
                slots[group].append(fitting[state])
            state_count += 1

    candidates = arrangements(root, slots)
    if candidates is None:
        return None
    names: Names = [None] * state_count
    for (group, slot), possible in candidates.items():
        if len(possible) == 1:
            names[numbers[group][slot]] = min(possible)
    return names


def _kinds(
    model: ModelShapes, groups: GroupShapes, fitting: dict[Shape, set[Shape]]
) -> list[_Kind]:
    """Return the kinds that the parameters and the states of known shape fall into."""
    # One state that fits several shapes makes them one kind, which goes by the least of them.
    alike = {shape: {shape} for shape in model.values()}
    for shapes in fitting.values():
        joined: set[Shape] = set().union(*(alike[shape] for shape in shapes))
        alike.update(dict.fromkeys(joined, joined))

    kinds: dict[Shape, _Kind] = defaultdict(_Kind)
    for name, shape in model.items():
        kinds[min(alike[shape])].names.append(name)
    for group, states in enumerate(groups):
        for state in states:
            if state is not None and fitting[state]:
                kinds[min(alike[min(fitting[state])])].state_counts[group] += 1
    return list(kinds.values())


def _known_groups(model: ModelShapes, kinds: list[_Kind], group_count: int) -> dict[str, int]:
    """Return the group of each parameter that surely has a state, where that is known.

    A kind with fewer states than parameters has some that are frozen, unused or buffers, and
    nothing says which.
    """
    whole = [kind for kind in kinds if kind.state_counts.total() == len(kind.names)]
    whole = [kind for kind in whole if not any(name.endswith(MOVED) for name in kind.names)]
    by_trainer = {name: _trainer_group(name, model[name]) for kind in whole for name in kind.names}
    follows_trainer = all(
        Counter(by_trainer[name] for name in kind.names) == kind.state_counts for kind in whole
    )
    if group_count == 2 and follows_trainer:
        return by_trainer

    group_of = {}
    for kind in whole:
        if len(kind.state_counts) == 1:
            group_of.update(dict.fromkeys(kind.names, min(kind.state_counts)))
    return group_of


def _trainer_group(name: str, shape: Shape) -> int:
    """Return 0 if the Trainer decays the parameter, and else 1.

    A vector that is called `weight` is taken for a LayerNorm's. Where it is not, the counts of
    the states show that.
    """
    is_gain = len(shape) == 1 and name.rpartition(".")[2] == "weight"
    return 1 if is_gain or NO_DECAY.search(name) else 0
