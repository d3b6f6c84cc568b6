"""Distributed Shampoo: `.../shampoo/factor_matrices/<j>`, square or a packed upper triangle."""

import math
from collections.abc import Iterator

import numpy as np

from kfac_cli.arrays import Array, Box, LazyArray, View, extent
from kfac_cli.io.contents import Contents, Unreadable
from kfac_cli.io.layouts.match import Layout, Match, by_root

# `distributed_state_dict` flattens the same path into a JSON list.
FACTOR = r'shampoo/factor_matrices/\d+|\[[^/]*"shampoo", "factor_matrices", "?\d+"?\]'
# Rows of a triangle that are read with one call.
ROWS = 64


def find(contents: Contents) -> Iterator[Match]:
    groups = by_root(FACTOR, contents.arrays)
    stored = {key[0]: contents.arrays[key[0]] for keys in groups.values() for key in keys}
    if not stored:
        return
    packed = sum(array.ndim == 1 for array in stored.values())
    action = f"{packed} upper triangles unpacked" if packed else "factors as stored"
    # The names are whole paths, so one match serves any number of optimisers.
    match = Match(Layout("Distributed Shampoo", action), "")
    for name, array in stored.items():
        match.add(name, _unpacked(array) if array.ndim == 1 else array, name)
    yield match


def _unpacked(packed: LazyArray) -> LazyArray:
    if isinstance(packed, Unreadable):
        return packed
    width = (math.isqrt(8 * packed.size + 1) - 1) // 2
    if width * (width + 1) // 2 != packed.size:
        return Unreadable(
            f"its {packed.size} entries are not the upper triangle of a square matrix. "
            "--raw shows the arrays as stored."
        )
    return Triangle(packed, width)


class Triangle(View):
    """The symmetric matrix whose upper triangle `base` holds row by row."""

    def __init__(self, base: LazyArray, width: int) -> None:
        super().__init__(base, (width, width))
        self.row_major = False

    def _read(self, box: Box) -> Array:
        rows, columns = box
        values = np.empty(extent(box), self.base.read((slice(0, 0),)).dtype)
        self._fill_upper(values, rows, columns)
        self._fill_upper(values.T, columns, rows)
        return values

    def _fill_upper(self, out: Array, rows: slice, columns: slice) -> None:
        width, stop = self.shape[0], min(rows.stop, columns.stop)

        def position(i: int, j: int) -> int:
            return i * width - i * (i + 1) // 2 + j

        for top in range(rows.start, stop, ROWS):
            bottom, origin = min(top + ROWS, stop), position(top, top)
            packed = self.base.read((slice(origin, position(bottom - 1, columns.stop)),))
            for i in range(top, bottom):
                j = max(i, columns.start)
                run = packed[position(i, j) - origin : position(i, columns.stop) - origin]
                out[i - rows.start, j - columns.start :] = run
