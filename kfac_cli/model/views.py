"""Arrays that are worked out from others as they are read."""

from collections.abc import Sequence

import numpy as np

from kfac_cli.model.arrays import UNNAMED, Array, Box, LazyArray, Shape, extent, relative

# Rows of a triangle that are read with one call.
ROWS = 64


class View(LazyArray):
    """An array of `shape` that is worked out from `base`.

    It starts with the label, the stored type, the unit and the best reading order of `base`.
    """

    def __init__(self, base: LazyArray, shape: Sequence[int]) -> None:
        super().__init__(shape, base.dtype)
        self.base = base
        self.label = base.label
        self.unit = base.unit
        self.row_major = base.row_major
        self.concurrent = base.concurrent

    @property
    def bases(self) -> list[LazyArray]:
        """Return the arrays that it reads."""
        return [self.base]

    def name_as(self, label: str) -> None:
        """Name the view and its unnamed bases, since a failed read is reported by the base."""
        super().name_as(label)
        for base in self.bases:
            if base.label == UNNAMED:
                base.name_as(label)


class Corner(View):
    """The leading `shape` entries of `base`: `base[:m, :n]` for the shape (m, n)."""

    def _read(self, box: Box) -> Array:
        return self.base.read(box)


class Member(View):
    """`base[index]`: one [d, d] matrix of a [k, d, d] stack."""

    def __init__(self, base: LazyArray, index: int) -> None:
        super().__init__(base, base.shape[1:])
        self.index = index
        self.label = f"{base.label}/{index}"

    def _read(self, box: Box) -> Array:
        box_in_stack = (slice(self.index, self.index + 1), *box)
        return self.base.read(box_in_stack).reshape(extent(box))


class Mean(View):
    """`base.mean(axis=0)`, in the type of `base`."""

    def __init__(self, base: LazyArray) -> None:
        super().__init__(base, base.shape[1:])

    def _read(self, box: Box) -> Array:
        members = self.base.read((slice(0, self.base.shape[0]), *box))
        with np.errstate(invalid="ignore"):
            return np.asarray(members.mean(axis=0, dtype=np.float64), members.dtype)


class Permuted(View):
    """`base.transpose(axes)`."""

    def __init__(self, base: LazyArray, axes: Sequence[int]) -> None:
        super().__init__(base, [base.shape[axis] for axis in axes])
        self.axes = tuple(axes)
        self.row_major = False

    def _read(self, box: Box) -> Array:
        box_in_base = tuple(box[self.axes.index(axis)] for axis in range(self.ndim))
        return self.base.read(box_in_base).transpose(self.axes)


def transposed(base: LazyArray) -> LazyArray:
    """Return a view of `base` with its last two axes swapped: [..., m, n] becomes [..., n, m]."""
    return Permuted(base, [*range(base.ndim - 2), base.ndim - 1, base.ndim - 2])


class Divided(View):
    """`base / divisor`, in float64."""

    def __init__(self, base: LazyArray, divisor: float) -> None:
        super().__init__(base, base.shape)
        self.divisor = divisor
        self.unit = base.unit / abs(divisor)

    @np.errstate(all="ignore")
    def _read(self, box: Box) -> Array:
        return np.asarray(np.divide(self.base.read(box), self.divisor, dtype=np.float64))


class Mosaic(View):
    """An array of `shape` that is stored in `pieces`, which must cover it.

    Each piece is a pair: the index of its first entry in the whole, and its array.
    """

    def __init__(self, shape: Sequence[int], pieces: Sequence[tuple[Shape, LazyArray]]) -> None:
        _, first_piece = pieces[0]
        super().__init__(first_piece, shape)
        self.pieces = pieces

    @property
    def bases(self) -> list[LazyArray]:
        """Return the array of each piece."""
        return [piece for _, piece in self.pieces]

    def _read(self, box: Box) -> Array:
        origin = [cut.start for cut in box]
        values = None
        for corner, piece in self.pieces:
            overlap = _overlap(box, corner, piece.shape)
            if overlap is None:
                continue
            block = piece.read(relative(corner, overlap))
            if values is None:
                values = np.empty(extent(box), block.dtype)
            values[relative(origin, overlap)] = block
        if values is None:  # the box has no entries
            return np.empty(extent(box))
        return values


def _overlap(box: Box, corner: Shape, shape: Shape) -> Box | None:
    """Return what of `box` lies in a piece of `shape` that starts at `corner`, or None."""
    cuts = []
    for cut, first, length in zip(box, corner, shape, strict=True):
        start = max(cut.start, first)
        stop = min(cut.stop, first + length)
        if start >= stop:
            return None
        cuts.append(slice(start, stop))
    return tuple(cuts)


class Unsqueezed(View):
    """`base` with one more axis, of length 1, at the position `axis`."""

    def __init__(self, base: LazyArray, axis: int) -> None:
        super().__init__(base, (*base.shape[:axis], 1, *base.shape[axis:]))
        self.axis = axis

    def _read(self, box: Box) -> Array:
        box_in_base = box[: self.axis] + box[self.axis + 1 :]
        return np.expand_dims(self.base.read(box_in_base), self.axis)


class Triangle(View):
    """The symmetric [width, width] matrix whose upper triangle `base` holds row by row.

    `base` has the shape [width (width + 1) / 2].
    """

    def __init__(self, base: LazyArray, width: int) -> None:
        super().__init__(base, (width, width))
        self.row_major = False

    def _read(self, box: Box) -> Array:
        rows, columns = box
        decoded_type = self.base.read((slice(0, 1),)).dtype
        values = np.empty(extent(box), decoded_type)
        self._fill_upper(values, rows, columns)
        self._fill_upper(values.T, columns, rows)
        return values

    def _fill_upper(self, out: Array, rows: slice, columns: slice) -> None:
        """Fill the entries of `out`, which is matrix[rows, columns], on and above the diagonal."""
        width = self.shape[0]

        def position(row: int, column: int) -> int:
            """Return the index in `base` of an entry with row <= column."""
            return row * width - row * (row + 1) // 2 + column

        # Rows from here on lie wholly below the diagonal.
        end_row = min(rows.stop, columns.stop)
        for top in range(rows.start, end_row, ROWS):
            bottom = min(top + ROWS, end_row)
            origin = position(top, top)
            packed = self.base.read((slice(origin, position(bottom - 1, columns.stop)),))
            for row in range(top, bottom):
                first_column = max(row, columns.start)
                start = position(row, first_column) - origin
                stop = position(row, columns.stop) - origin
                out[row - rows.start, first_column - columns.start :] = packed[start:stop]
