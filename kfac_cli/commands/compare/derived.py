"""Compares derived arrays by what they do, which ties eigenvalues to the order of their basis."""

from collections.abc import Sequence

import numpy as np

from kfac_cli.commands.compare.hints.order import explain
from kfac_cli.model.arrays import Array, Floats, InMemory
from kfac_cli.model.layer import Axis, Entry
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.views import transposed
from kfac_cli.numerics.differences.bases import align, rayleigh
from kfac_cli.numerics.differences.comparison import Agreement, Comparison


class Derived:
    """The derived arrays of two sources."""

    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self.layers = {x: block for s in snapshots for block in s.layers for x in block.derived}
        self.bases: dict[Entry, tuple[Agreement, Array | None]] = {}

    def explain(self, left: Entry, right: Entry, comparison: Comparison) -> Agreement | None:
        """None unless both are eigenvectors or eigenvalues, of one shape."""
        if (
            not (left in self.layers and right in self.layers)
            or left.array.shape != right.array.shape
        ):
            return None
        mine, theirs = self.layers[left], self.layers[right]
        if left is mine.corrected and right is theirs.corrected:
            axes = list(zip(mine.weight_axes, theirs.weight_axes, strict=False))
            return self._values(
                left, right, axes if len(axes) == left.array.ndim else [], comparison
            )
        a, b = (
            next((p for p in self.layers[x].axes if x in p.derived), Axis()) for x in (left, right)
        )
        if left is a.eigenvectors and right is b.eigenvectors:
            return self._basis(a, b, comparison)[0]
        if left is a.eigenvalues and right is b.eigenvalues:
            free = comparison.up_to_scale or mine.schedule.scaled != theirs.schedule.scaled
            return self._values(left, right, [(a, b)], comparison._replace(up_to_scale=free))
        return None

    def _values(
        self, left: Entry, right: Entry, axes: list[tuple[Axis, Axis]], comparison: Comparison
    ) -> Agreement:
        actual = left.array
        for axis, parts in enumerate(axes):
            order = self._basis(*parts, comparison)[1]
            if order is not None and len(order) == actual.shape[axis]:
                actual = InMemory(np.take(actual.read(), order, axis))
        return explain(actual, right.array, comparison)

    def _basis(self, a: Axis, b: Axis, comparison: Comparison) -> tuple[Agreement, Array | None]:
        """The verdict, and if that is a pass, the order of the columns."""
        left, right = a.eigenvectors, b.eigenvectors
        if not (left and right and left.array.shape == right.array.shape):
            return Agreement("shape"), None
        if left not in self.bases:
            comparison = comparison._replace(up_to_scale=False)
            self.bases[left] = self._aligned(left, right, (a, b), comparison)
        return self.bases[left]

    def _aligned(
        self, left: Entry, right: Entry, parts: tuple[Axis, Axis], comparison: Comparison
    ) -> tuple[Agreement, Array | None]:
        if (plain := comparison.judge(left.array, right.array)).status != "different":
            return plain, None
        theirs = self._weights(right, parts[1])
        mine = self._weights(left, parts[0]) if theirs is None else None
        aligned = align(left.array, right.array, (mine, theirs))
        for pair in filter(None, (aligned.columns, aligned.operators)):
            if (verdict := comparison.judge(*pair)).passed:
                return verdict._replace(status="close"), aligned.order
        # A transposed basis, too, may have other signs, which are then its rows'.
        if comparison.judge(
            *align(transposed(left.array), right.array, (None, None)).columns
        ).passed:
            plain = plain._replace(hint="transposed", cause="one has its vectors in rows.")
        else:
            plain = explain(left.array, right.array, comparison)
        return verdict._replace(scale=plain.scale, hint=plain.hint, cause=plain.cause), None

    def _weights(self, basis: Entry, part: Axis) -> Floats | None:
        """An eigenvalue for each column, from the best evidence that its side has."""
        shape, block = basis.array.shape, self.layers[basis]
        if part.eigenvalues and part.eigenvalues.array.shape == shape[:-1]:
            return part.eigenvalues.array.load()
        if part.covariance and part.covariance.array.shape == shape:
            return rayleigh(basis.array, part.covariance.array)
        axis, corrected = block.weight_axes.index(part), block.corrected
        if corrected and len(shape) == 2 and corrected.array.shape[axis:][:1] == shape[:1]:
            return np.asarray(
                np.moveaxis(corrected.array.load(), axis, 0).reshape(shape[0], -1).mean(axis=1)
            )
        return None
