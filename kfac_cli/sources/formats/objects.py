"""Turns nested objects into a tree, whether they are pickled or alive."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kfac_cli.limits import MAX_ARRAYS, MAX_AXES, require_loadable, require_nesting
from kfac_cli.model.arrays import UNNAMED, Array, InMemory
from kfac_cli.model.tree import Content, Node, NotNumbers, Unreadable
from kfac_cli.sources.formats.binary.files import cause

Plain = str | int | float
# An object without arrays is listed under its further names only if it has this few parts. That
# covers settings which several groups share, and keeps a web of shared lists from taking for ever.
SMALL = 64


NUMBERS = int, float, np.integer, np.floating
FACTOR_NAME = re.compile(r"(^|[/_.])(Q?[AG]|A_diagonal|corrected_eigenvalues)$")
SETTINGS = re.compile(
    r"(^|[/_])(config|cfg|args|options|hparams|hyper_parameters|param_groups|schedulers?|callbacks"
    r"|metrics|history|logs?)(/|$)",
    re.I,
)


class _ListWithNan(NotNumbers):
    @property
    def reason(self) -> str:
        return "it is a list that is taken for settings or scores. It holds NaN."


def written_out(
    value: Any, least_axes: int, number: Callable[[Any], Any] = lambda item: item
) -> Array | None:
    """Return the array that nested lists or tuples of numbers spell, or else None.

    `number` gives the plain number that an item stands for.
    """
    shape: list[int] = []
    first = value
    while isinstance(first, list | tuple) and first and len(shape) < MAX_AXES:
        shape.append(len(first))
        first = first[0]
    if len(shape) < least_axes or not isinstance(number(first), NUMBERS):
        return None
    # A pickle can repeat one row many times in a few bytes.
    require_loadable(8 * math.prod(shape))
    items = [value]
    for length in shape:
        if not all(isinstance(row, list | tuple) and len(row) == length for row in items):
            return None
        items = [item for row in items for item in row]
    items = [number(item) for item in items]
    if not all(isinstance(item, NUMBERS) for item in items):
        return None
    array = np.array(items).reshape(shape)
    return array if array.dtype.kind in "fiub" else None


def _list_content(value: Any, path: str, number: Callable[[Any], Any]) -> Content | None:
    """Return what the list or tuple at `path` counts as, or None if its items are to be walked.

    Under a factor's name, any numbers are an array. Elsewhere, outside a trainer's settings and
    scores, so are lists of rows of floats, which is what `tolist` gives, and any rows with NaN.
    """
    named_as_factor = bool(FACTOR_NAME.search(path))
    array = written_out(value, 1, number)
    if array is None:
        return None
    has_nan = bool((array != array).any())
    if SETTINGS.search(path):
        is_array = False
    elif array.ndim == 1:
        is_array = named_as_factor
    else:
        from_tolist = isinstance(value[0], list) and array.dtype.kind == "f"
        is_array = named_as_factor or from_tolist or has_nan
    if is_array:
        return InMemory(array, UNNAMED)
    return _ListWithNan("a list") if has_nan else None


@dataclass
class ObjectWalk:
    """Names each array by the keys, positions and attributes that lead to it."""

    # The array or the plain value that an object stands for, if any.
    leaf: Callable[[Any], Content | Plain | None]
    # (key, child) pairs. A position is an int, and the empty key adds nothing to the path.
    children: Callable[[Any], Iterable[tuple[str | int, Any]]]
    kind: Callable[[Any], str] = lambda _: ""
    # The plain number that an item of a list stands for.
    number: Callable[[Any], Any] = lambda item: item
    # By id, the objects not to enter. They are held, so that no other gets the same id.
    barred: dict[int, Any] = field(default_factory=dict)
    visits: int = 0

    def tree(self, saved: Any) -> Node:
        self._visit(saved, root := Node(), 0)
        return root

    def _visit(self, saved: Any, node: Node, depth: int) -> None:
        self.visits += 1
        if id(saved) in self.barred:
            return
        require_nesting(depth)
        try:
            found = saved if isinstance(saved, Plain) else self.leaf(saved)
            if found is None and isinstance(saved, list | tuple):
                found = _list_content(saved, node.path, self.number)
        except Exception as error:
            found = Unreadable(cause(error))
        if isinstance(found, Plain):
            node.value = found
        elif found is not None:
            node.add("", found)
        else:
            node.kind = node.kind or self.kind(saved)
            arrays, visits, self.barred[id(saved)] = node.arrays, self.visits, saved
            for key, child in self.children(saved):
                if not (isinstance(key, int) and key > MAX_ARRAYS and isinstance(child, Plain)):
                    self._visit(child, node.make(str(key)), depth + 1)
            if node.arrays > arrays or self.visits - visits <= SMALL:
                del self.barred[id(saved)]
