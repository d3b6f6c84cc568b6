"""Arrays that are worked out from others as they are read."""

from collections.abc import Sequence

import numpy as np

from kfac_cli.model.arrays import UNNAMED, Array, Box, LazyArray, Shape, extent, relative

# Rows of a triangle that are read with one call.
ROWS = 64


class View(LazyArray):
    """An array worked out from `base`, which keeps its stored type and its reading habits."""

    def __init__(self, base: LazyArray, shape: Sequence[int]) -> None:
        super().__init__(shape, base.dtype)
        self.base, self.label, self.unit = base, base.label, base.unit
        self.row_major, self.concurrent = base.row_major, base.concurrent

    @property
    def bases(self) -> list[LazyArray]:
        """The arrays that it reads."""
        return [self.base]

    def name_as(self, label: str) -> None:
        """A failed read is reported by the array that it happens in, so name those too."""
        super().name_as(label)
        for base in self.bases:
            if base.label == UNNAMED:
                base.name_as(label)


class Corner(View):
    """The leading `shape` entries of `base`."""

    def _read(self, box: Box) -> Array:
        return self.base.read(box)


class Member(View):
    """`base[index]`: one matrix of a stack."""

    def __init__(self, base: LazyArray, index: int) -> None:
        super().__init__(base, base.shape[1:])
        self.index, self.label = index, f"{base.label}/{index}"

    def _read(self, box: Box) -> Array:
        return self.base.read((slice(self.index, self.index + 1), *box)).reshape(extent(box))


class Permuted(View):
    """`base.transpose(axes)`."""

    def __init__(self, base: LazyArray, axes: Sequence[int]) -> None:
        super().__init__(base, [base.shape[axis] for axis in axes])
        self.axes, self.row_major = tuple(axes), False

    def _read(self, box: Box) -> Array:
        stored = tuple(box[self.axes.index(axis)] for axis in range(self.ndim))
        return self.base.read(stored).transpose(self.axes)


def transposed(base: LazyArray) -> LazyArray:
    """`base` with its last two axes swapped."""
    return Permuted(base, [*range(base.ndim - 2), base.ndim - 1, base.ndim - 2])


class Divided(View):
    """`base / divisor`, in float64."""

    def __init__(self, base: LazyArray, divisor: float) -> None:
        super().__init__(base, base.shape)
        self.divisor, self.unit = divisor, base.unit / abs(divisor)

    @np.errstate(all="ignore")
    def _read(self, box: Box) -> Array:
        return np.asarray(np.divide(self.base.read(box), self.divisor, dtype=np.float64))


class Mosaic(View):
    """An array that is stored in `pieces`, each with the index of its first entry."""

    def __init__(self, shape: Sequence[int], pieces: list[tuple[Shape, LazyArray]]) -> None:
        super().__init__(pieces[0][1], shape)
        self.pieces = pieces

    @property
    def bases(self) -> list[LazyArray]:
        return [piece for _, piece in self.pieces]

    def _read(self, box: Box) -> Array:
        values, origin = None, [s.start for s in box]
        for corner, piece in self.pieces:
            axes = zip(box, corner, piece.shape, strict=True)
            shared = [slice(max(s.start, at), min(s.stop, at + n)) for s, at, n in axes]
            if all(s.start < s.stop for s in shared):
                block = piece.read(relative(corner, shared))
                values = np.empty(extent(box), block.dtype) if values is None else values
                values[relative(origin, shared)] = block
        return np.empty(extent(box)) if values is None else values


class Unsqueezed(View):
    """`base` with one more axis, of length 1."""

    def __init__(self, base: LazyArray, axis: int) -> None:
        super().__init__(base, (*base.shape[:axis], 1, *base.shape[axis:]))
        self.axis = axis

    def _read(self, box: Box) -> Array:
        return np.expand_dims(self.base.read(box[: self.axis] + box[self.axis + 1 :]), self.axis)


class Triangle(View):
    """The symmetric matrix whose upper triangle `base` holds row by row."""

    def __init__(self, base: LazyArray, width: int) -> None:
        super().__init__(base, (width, width))
        self.row_major = False

    def _read(self, box: Box) -> Array:
        rows, columns = box
        values = np.empty(extent(box), self.base.read((slice(0, 1),)).dtype)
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
