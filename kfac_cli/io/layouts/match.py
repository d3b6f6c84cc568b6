"""What a layout finds, and the steps that several layouts share."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kfac_cli.arrays import Divided, LazyArray
from kfac_cli.choices import DampingMode
from kfac_cli.io.contents import Unreadable
from kfac_cli.text import dims


class Layout(NamedTuple):
    name: str
    action: str  # what was done to the stored arrays, for the report
    mode: DampingMode = DampingMode.FACTOR
    damping: float | None = None


class Entry(NamedTuple):
    name: str
    array: LazyArray
    layout: Layout | None = None  # set on a layout's factors
    beside: bool = False  # stored with a layout's factors, but not one of them
    stored: str = ""  # where a layout's factor is kept


@dataclass
class Match:
    layout: Layout
    root: str  # where the layout starts
    factors: dict[str, tuple[LazyArray, str]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def add(self, name: str, array: LazyArray, *stored: str) -> None:
        """Add the factor `name`, made from the `stored` arrays."""
        square = array.ndim == 2 and array.shape[0] == array.shape[1] > 0
        if isinstance(array, Unreadable):
            array = Unreadable(array.reason)
        elif not square:
            array = Unreadable(
                f"a {self.layout.name} factor must be a square matrix, but this has shape "
                f"{dims(array.shape)}. --raw shows the arrays as stored."
            )
        self.factors[name] = array, stored[0] if stored else ""
        self.used.update(stored)


def by_root(pattern: str, names: Iterable[str]) -> dict[str, list[re.Match[str]]]:
    """The names that end in `pattern`, grouped by the path that leads to it."""
    regex = re.compile(rf"(?:(?P<root>.*?)/)??(?:{pattern})", re.S)
    groups = defaultdict(list)
    for name in names:
        if found := regex.fullmatch(name):
            groups[found["root"] or ""].append(found)
    return groups


def per_sample(total: LazyArray, count: LazyArray | None, count_file: str) -> LazyArray:
    """A sum over samples, divided by the `count` that its library keeps in `count_file`."""
    if isinstance(total, Unreadable):
        return total
    if count is None:
        return Unreadable(
            f"its count is missing from {count_file}, so its scale is unknown. "
            "Restore that file, or read the sums with --raw."
        )
    if isinstance(count, Unreadable):
        return Unreadable(f"its count is in {count_file}, but {count.reason}")
    number = float(count.read().item()) if count.size == 1 else math.nan
    if not 0 < number < math.inf:
        return Unreadable(f"its count in {count_file} is {number:g}, so no samples were recorded.")
    return Divided(total, number)
