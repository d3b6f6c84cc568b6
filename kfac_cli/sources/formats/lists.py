"""Decides when nested lists of numbers, such as `tolist` gives, count as an array."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kfac_cli.limits import MAX_AXES, require_loadable
from kfac_cli.model.arrays import UNNAMED, Array, InMemory
from kfac_cli.model.tree import Content, NotNumbers
from kfac_cli.sources.formats.binary.elements import REAL_KINDS

NUMBERS = int, float, np.integer, np.floating
FACTOR_NAME = re.compile(r"(^|[/_.])(Q?[AG]|A_diagonal|corrected_eigenvalues)$")
# The keys under which trainers keep their settings and scores.
SETTINGS = re.compile(
    r"(^|[/_])(config|cfg|args|options|hparams|hyper_parameters|param_groups|schedulers?|callbacks"
    r"|metrics|history|logs?)(/|$)",
    re.I,
)


@dataclass(frozen=True, kw_only=True)
class ListWithNan(NotNumbers):
    """A list that is not judged, but is reported because it holds NaN."""

    last: float  # its last number, which in a log of losses is the current one

    @property
    def reason(self) -> str:
        return "it is a list that is taken for settings or scores. It holds NaN."


def written_out(
    value: Any, least_axes: int, number: Callable[[Any], Any] = lambda item: item
) -> Array | None:
    """Return the array that the nested lists or tuples `value` spell.

    Return None if they are ragged, hold anything but real numbers, or have fewer than
    `least_axes` levels. `number` returns the plain number that an item stands for.
    """
    shape: list[int] = []
    first = value
    while isinstance(first, list | tuple) and first and len(shape) < MAX_AXES:
        shape.append(len(first))
        first = first[0]
    if len(shape) < least_axes or not isinstance(number(first), NUMBERS):
        return None
    # A pickle can repeat one row many times in a few bytes.
    require_loadable(np.float64().itemsize * math.prod(shape))
    items = _flattened(value, shape)
    if items is None:
        return None
    numbers = [number(item) for item in items]
    if not all(isinstance(item, NUMBERS) for item in numbers):
        return None
    array = np.array(numbers).reshape(shape)
    return array if array.dtype.kind in REAL_KINDS else None


def _flattened(value: Any, shape: list[int]) -> list[Any] | None:
    """Return the innermost items of nested lists, or None unless the lists have `shape`."""
    items = [value]
    for length in shape:
        rows = items
        items = []
        for row in rows:
            if not isinstance(row, list | tuple) or len(row) != length:
                return None
            items.extend(row)
    return items


def list_content(value: Any, path: str, number: Callable[[Any], Any]) -> Content | None:
    """Return what the list or tuple at `path` counts as, or None if its items are to be walked.

    Under a factor's name, any numbers are an array. Elsewhere, outside a trainer's settings and
    scores, so are lists of rows of floats, which is what `tolist` gives, and any rows with NaN.
    So is an optimiser's setting with NaN in it, such as `betas`, which a gate must not miss.
    """
    array = written_out(value, least_axes=1, number=number)
    if array is None:
        return None
    named_as_factor = bool(FACTOR_NAME.search(path))
    has_nan = bool(np.isnan(array).any())
    if has_nan and "param_groups" in path:
        is_array = True
    elif SETTINGS.search(path):
        is_array = False
    elif array.ndim == 1:
        is_array = named_as_factor
    else:
        from_tolist = isinstance(value[0], list) and array.dtype.kind == "f"
        is_array = named_as_factor or from_tolist or has_nan
    if is_array:
        return InMemory(array, UNNAMED)
    return ListWithNan("a list", last=float(array.flat[-1])) if has_nan else None
