"""kfac-pytorch: a preconditioner's state dict, with `layers/<module>/{A,G}` and `damping`."""

import math
from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.io.contents import Contents
from kfac_cli.io.layouts.match import Layout, Match, by_root
from kfac_cli.text import join, some

# One of these tells the layout from someone's own dict of layers. Any but `steps` may be absent,
# because the library does not save a hyperparameter that is given as a function.
SIBLINGS = "steps", "damping", "factor_decay", "factor_update_steps"


def find(contents: Contents) -> Iterator[Match]:
    for root, keys in by_root(r"layers/(?P<name>(.*/)?[AG])", contents.values).items():
        if not any(join(root, key) in contents.values for key in SIBLINGS):
            continue
        damping = _damping(contents, join(root, "damping"))
        action = "factors as stored"
        if damping is not None:
            action += f"; it records damping {damping:g}"
        if unset := [key["name"] for key in keys if key[0] not in contents.arrays]:
            action += f"; not computed yet (None): {some(unset)}"
        match = Match(Layout("kfac-pytorch", action, DampingMode.EXACT, damping), root)
        for key in keys:
            if key[0] in contents.arrays:
                match.add(key["name"], contents.arrays[key[0]], key[0])
        yield match


def _damping(contents: Contents, name: str) -> float | None:
    value, tensor = contents.values.get(name), contents.arrays.get(name)
    if tensor is not None and tensor.size == 1:
        value = tensor.read().item()
    return float(value) if isinstance(value, int | float) and 0 <= value < math.inf else None
