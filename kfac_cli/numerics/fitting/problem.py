"""A gradient and its update in a layer's eigenbasis, where a right update is a plain product.

There, update[i, j] = scale * (damped eigenvalue [i, j]) ** exponent * gradient[i, j]. Every array
is [groups, out, in], or has 1 for an axis along which it does not change.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from kfac_cli.model.arrays import Array, Floats

# A fit has four parameters at most, which so many rows and columns fix far within the rounding.
SAMPLE_WIDTH = 48
# Groups differ in their dampings, so a sample has several.
LEAST_GROUPS = 3


class Rounding(NamedTuple):
    """The relative error that each input may carry."""

    gradient: float
    update: float
    arithmetic: float  # of each product that the implementation formed


class Factor(NamedTuple):
    """One side of a layer, as Q diag(values) Q^T times `unit`."""

    values: Floats  # [groups, n], at most 1
    vectors: Floats | None  # [groups, n, n], or None for the identity
    unit: float
    error: Floats  # [groups]: what rounding may add to one entry, over `unit`

    @classmethod
    def of(cls, values: Floats, vectors: Floats | None, stored: float, solved: float) -> Self:
        """Return the factor with these eigenpairs.

        Storing it erred by the share `stored` of its Frobenius norm, and inverting it by the share
        `solved` of its spectral norm. Both errors are spread over its n * n entries.
        """
        unit = float(np.abs(values).max()) or 1.0
        values = values / unit
        width = values.shape[1]
        of_storage = stored * np.linalg.norm(values, axis=1) / width
        of_solver = solved * np.abs(values).max(axis=1) / math.sqrt(width)
        return cls(values, vectors, unit, np.maximum(of_storage, of_solver))

    @classmethod
    def of_basis(cls, groups: int, width: int, vectors: Floats | None = None) -> Self:
        """Return the identity in the basis `vectors`, for a side that has no eigenvalues."""
        return cls.of(np.ones((groups, width)), vectors, stored=0.0, solved=0.0)

    def turns(self) -> Floats:
        """Return the angle [groups, n] by which rounding may turn each eigenvector.

        It is the error over the gap to the nearest other eigenvalue, and at most 1.
        """
        if self.vectors is None or not self.error.any():
            return np.zeros_like(self.values)
        order = np.argsort(self.values, axis=1)
        steps = np.diff(np.take_along_axis(self.values, order, 1), prepend=-np.inf, append=np.inf)
        gaps = np.empty_like(self.values)
        np.put_along_axis(gaps, order, np.minimum(steps[:, :-1], steps[:, 1:]), 1)
        return np.fmin(self.error[:, None] / gaps, 1.0)


class Curvature(NamedTuple):
    """What an update is fitted to: two factors, one matrix in `a`, or EK-FAC's eigenvalues."""

    a: Factor
    g: Factor
    corrected: Floats | None = None  # [groups, out, in], in place of the products of eigenvalues
    is_single: bool = False  # `g` is the identity, and takes no damping


class Selection(NamedTuple):
    """Some groups, rows and columns of an eigenbasis, each by ascending index."""

    groups: Array
    rows: Array
    columns: Array

    def of(self, values: Floats) -> Floats:
        """Return those entries of `values`. An axis of length 1 stays so."""
        indices = [
            index if length > 1 else np.zeros(1, int)
            for index, length in zip(self, values.shape, strict=True)
        ]
        return values[np.ix_(*indices)]


@dataclass(frozen=True)
class Problem:
    """A gradient, an update and eigenvalues, entry by entry. It may be a sample of a layer's."""

    curvature: Curvature  # of the whole layer
    rounding: Rounding
    gradient: Floats  # the whole layer's has a mean square of 1, and so has its update
    update: Floats
    gain: float  # the size of the update over that of the gradient, as they were given
    groups: Array  # the layer's groups that it has
    a: Floats  # [groups, 1, in]
    g: Floats  # [groups, out, 1]
    corrected: Floats | None
    # The squared angle by which the implementation's basis may differ from this one.
    turned: Floats

    def by_group(self, values: Floats) -> Floats:
        """Return one value for each of the layer's groups as [groups, 1, 1], for those it has."""
        return values[self.groups, None, None]

    def selected(self, selection: Selection) -> Self:
        """Return the problem that has only these entries."""
        return replace(
            self,
            gradient=selection.of(self.gradient),
            update=selection.of(self.update),
            groups=self.groups[selection.groups],
            a=selection.of(self.a),
            g=selection.of(self.g),
            corrected=None if self.corrected is None else selection.of(self.corrected),
            turned=selection.of(self.turned),
        )

    def in_turned_basis(self, a: Factor, g: Factor) -> Self:
        """Return it for an implementation that found eigenvectors of `a` and `g` by itself."""
        return replace(self, turned=g.turns()[:, :, None] ** 2 + a.turns()[:, None, :] ** 2)

    def sample(self) -> Selection:
        """Return a few thousand entries that span the spectrum, where the gradient is not zero."""
        used = self.gradient != 0
        most = SAMPLE_WIDTH**2
        used_columns = used.any(axis=(0, 1))
        rows = spread(used.any(axis=(0, 2)), max(SAMPLE_WIDTH, most // int(used_columns.sum())))
        columns = spread(used_columns, max(SAMPLE_WIDTH, most // len(rows)))
        groups = spread(used.any(axis=(1, 2)), max(LEAST_GROUPS, most // len(rows) // len(columns)))
        return Selection(groups, rows, columns)


def pose(curvature: Curvature, gradient: Floats, update: Floats, rounding: Rounding) -> Problem:
    """Return the problem of a gradient and an update [groups, out, in], neither of them zero."""
    gradient_size = root_mean_square(gradient)
    update_size = root_mean_square(update)
    return Problem(
        curvature,
        rounding,
        gradient=rotated(gradient / gradient_size, curvature),
        update=rotated(update / update_size, curvature),
        gain=update_size / gradient_size,
        groups=np.arange(len(gradient)),
        a=curvature.a.values[:, None, :],
        g=curvature.g.values[:, :, None],
        corrected=curvature.corrected,
        turned=np.zeros((1, 1, 1)),
    )


def rotated(values: Floats, curvature: Curvature) -> Floats:
    """Return QG^T values QA, for `values` [groups, out, in]."""
    if curvature.g.vectors is not None:
        values = curvature.g.vectors.mT @ values
    if curvature.a.vectors is not None:
        values = values @ curvature.a.vectors
    return values


def root_mean_square(values: Floats) -> float:
    """Return sqrt(mean(values ** 2)), also where the squares would leave float64's range."""
    peak = float(max(values.max(), -values.min()))
    if not 0 < peak < math.inf:
        return peak
    return peak * float(np.linalg.norm(values / peak)) / math.sqrt(values.size)


def spread(usable: Array, most: int) -> Array:
    """Return at most `most` of the places where the mask `usable` is set.

    They lie closest at the two ends, where eigenvalues differ most and a damping shows.
    """
    places = np.flatnonzero(usable)
    if len(places) <= most:
        return places
    shares = (1 - np.cos(np.linspace(0, np.pi, most))) / 2
    chosen = np.unique(np.rint(shares * (len(places) - 1)).astype(int))
    return np.take(places, chosen)
