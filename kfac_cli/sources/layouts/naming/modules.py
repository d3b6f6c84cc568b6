"""The tree of modules that the dotted names of a model's parameters spell out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from kfac_cli.model.arrays import Shape
from kfac_cli.sources.layouts.naming.shapes import ModelShapes

# The tree is searched by recursion. No real model is nested nearly this deep.
MOST_LEVELS = 100


@dataclass(eq=False)
class Module:
    """A module, or at a leaf of the tree a parameter."""

    key: str = ""
    parent: "Module | None" = None
    children: dict[str, "Module"] = field(default_factory=dict)
    # For each of the optimiser's groups, how many of its known members lie at or under this.
    counts: Counter[int] = field(default_factory=Counter)
    name: str = ""  # the whole name of a parameter
    shape: Shape = ()  # of a parameter

    def is_near(self, key: str) -> bool:
        """Return whether this module, or one above it, has a child called `key`."""
        if key in self.children:
            return True
        return self.parent is not None and self.parent.is_near(key)


def module_tree(model: ModelShapes, group_of: Mapping[str, int]) -> Module | None:
    """Return the root of the tree, or None if the names in `model` spell out no tree.

    `group_of` gives the optimiser's group for those parameters whose group is known.
    """
    root = Module()
    leaves = []
    for name, shape in model.items():
        keys = name.split(".")
        if len(keys) > MOST_LEVELS:
            return None
        module = root
        for key in keys:
            if key not in module.children:
                module.children[key] = Module(key, module)
            module = module.children[key]
            if name in group_of:
                module.counts[group_of[name]] += 1
        module.name = name
        module.shape = shape
        leaves.append(module)
    return None if any(leaf.children for leaf in leaves) else root
