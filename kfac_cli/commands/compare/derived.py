"""Compares derived arrays by what they do, which ties eigenvalues to the order of their basis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kfac_cli.commands.compare.hints.streaming import Transposed
from kfac_cli.commands.compare.registry import diagnose
from kfac_cli.model.arrays import Array, Floats, InMemory
from kfac_cli.model.layer import Axis, Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.views import transposed
from kfac_cli.numerics.differences.bases import align, rayleigh
from kfac_cli.numerics.differences.comparison import Agreement, Comparison


class _BasisVerdict(NamedTuple):
    """Whether two eigenbases are the same, and the order of the columns that makes them so."""

    agreement: Agreement
    order: Array | None = None  # expected's column j is actual's order[j]


class DerivedArrays:
    """The eigenvectors and eigenvalues of two sources. Each pair of bases is aligned once."""

    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self._layers: dict[Entry, Layer] = {}
        for snapshot in snapshots:
            for layer in snapshot.layers:
                self._layers.update(dict.fromkeys(layer.derived, layer))
        self._verdicts: dict[Entry, _BasisVerdict] = {}

    def diagnose(self, actual: Entry, expected: Entry, comparison: Comparison) -> Agreement | None:
        """Return the verdict on two eigenbases, or two arrays of eigenvalues, of one shape.

        Signs and order do not count. Return None for any other pair.
        """
        if actual not in self._layers or expected not in self._layers:
            return None
        if actual.array.shape != expected.array.shape:
            return None
        actual_layer = self._layers[actual]
        expected_layer = self._layers[expected]
        if actual is actual_layer.corrected and expected is expected_layer.corrected:
            axes = list(zip(actual_layer.weight_axes, expected_layer.weight_axes, strict=False))
            if len(axes) != actual.array.ndim:
                axes = []
            return self._eigenvalues(actual, expected, axes, comparison)
        actual_axis = self._axis(actual)
        expected_axis = self._axis(expected)
        if actual is actual_axis.eigenvectors and expected is expected_axis.eigenvectors:
            return self._bases(actual_axis, expected_axis, comparison).agreement
        if actual is actual_axis.eigenvalues and expected is expected_axis.eigenvalues:
            if actual_layer.schedule.scaled != expected_layer.schedule.scaled:
                comparison = comparison._replace(up_to_scale=True)
            return self._eigenvalues(actual, expected, [(actual_axis, expected_axis)], comparison)
        return None

    def _axis(self, entry: Entry) -> Axis:
        """Return the axis that `entry` is derived along. Corrected eigenvalues get an empty one."""
        for axis in self._layers[entry].axes:
            if entry in axis.derived:
                return axis
        return Axis()

    def _eigenvalues(
        self, actual: Entry, expected: Entry, axes: list[tuple[Axis, Axis]], comparison: Comparison
    ) -> Agreement:
        """Judge eigenvalues in the order of their bases. `axes` has a pair for each dimension."""
        values = actual.array
        for dimension, (actual_axis, expected_axis) in enumerate(axes):
            order = self._bases(actual_axis, expected_axis, comparison).order
            if order is not None and len(order) == values.shape[dimension]:
                values = InMemory(np.take(values.read(), order, dimension))
        return diagnose(values, expected.array, comparison)

    def _bases(self, actual: Axis, expected: Axis, comparison: Comparison) -> _BasisVerdict:
        """Return the verdict on the eigenvectors of two axes, which is worked out only once."""
        left = actual.eigenvectors
        right = expected.eigenvectors
        if not (left and right and left.array.shape == right.array.shape):
            return _BasisVerdict(Agreement("shape"))
        if left not in self._verdicts:
            comparison = comparison._replace(up_to_scale=False)
            self._verdicts[left] = self._judge_bases(left, right, actual, expected, comparison)
        return self._verdicts[left]

    def _judge_bases(
        self,
        actual: Entry,
        expected: Entry,
        actual_axis: Axis,
        expected_axis: Axis,
        comparison: Comparison,
    ) -> _BasisVerdict:
        """Judge two bases as they stand, then column by column, then by what they do."""
        as_stored = comparison.judge(actual.array, expected.array)
        if as_stored.status != "different":
            return _BasisVerdict(as_stored)
        expected_weights = self._weights(expected, expected_axis)
        actual_weights = self._weights(actual, actual_axis) if expected_weights is None else None
        aligned = align(actual.array, expected.array, actual_weights, expected_weights)
        agreement = comparison.judge(*aligned.columns)
        if not agreement.passed and aligned.operators:
            agreement = comparison.judge(*aligned.operators)
        if agreement.passed:
            return _BasisVerdict(agreement._replace(status="close"), aligned.order)

        # A transposed basis, too, may have other signs, which are then its rows'.
        turned = align(transposed(actual.array), expected.array, None, None)
        if comparison.judge(*turned.columns).passed:
            hinted = as_stored._replace(hint=Transposed.name, cause="one has its vectors in rows.")
        else:
            hinted = diagnose(actual.array, expected.array, comparison)
        agreement = agreement._replace(scale=hinted.scale, hint=hinted.hint, cause=hinted.cause)
        return _BasisVerdict(agreement)

    def _weights(self, basis: Entry, axis: Axis) -> Floats | None:
        """Return an eigenvalue for each column of `basis`, from the best that its source has."""
        shape = basis.array.shape
        if axis.eigenvalues and axis.eigenvalues.array.shape == shape[:-1]:
            return axis.eigenvalues.array.load()
        if axis.covariance and axis.covariance.array.shape == shape:
            return rayleigh(basis.array, axis.covariance.array)
        layer = self._layers[basis]
        if layer.corrected is None or len(shape) != 2:
            return None
        corrected = layer.corrected.array
        dimension = layer.weight_axes.index(axis)
        if dimension >= corrected.ndim or corrected.shape[dimension] != shape[0]:
            return None
        by_column = np.moveaxis(corrected.load(), dimension, 0).reshape(shape[0], -1)
        return np.asarray(by_column.mean(axis=1))
