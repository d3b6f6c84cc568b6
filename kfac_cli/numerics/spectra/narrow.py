"""Measures many narrow matrices at once, where one at a time would be all overhead."""

from collections.abc import Sequence

import numpy as np

from kfac_cli.model.arrays import Floats, LazyArray
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.norms import is_moderate
from kfac_cli.numerics.precision import float_type, noise_floor
from kfac_cli.numerics.spectra.features import Inertia, is_plainly_full_rank
from kfac_cli.numerics.spectra.measurements import Measurements
from kfac_cli.numerics.spectra.profile import Profile

# The widest matrix that gains from this.
NARROW = 32
# How many are taken together.
TOGETHER = 512


@np.errstate(all="ignore")
def measure_narrow(
    arrays: Sequence[LazyArray], precisions: Sequence[str | None]
) -> list[Measurements | None]:
    """Return the measurements of matrices [n, n] of one width, each with its `precisions` entry.

    Only one that is symmetric and plainly of full rank is measured here. Any other gets None, and
    needs the care of `measure`.
    """
    stack = np.array([array.read() for array in arrays], np.float64)
    diagonals = stack.diagonal(axis1=1, axis2=2)
    # Lists, since Python's floats are quicker than NumPy's when taken one by one.
    norms = _norms(stack).tolist()
    skews = _norms(stack - stack.mT).tolist()
    traces = diagonals.sum(axis=1).tolist()
    largest_diagonals = diagonals.max(axis=1).tolist()

    is_plain = np.array([is_moderate(norm) for norm in norms]) & diagonals.all(axis=1)
    # The others become zeros, since a NaN in one would stop the solver for all.
    symmetric_parts = np.where(is_plain[:, None, None], 0.5 * stack + 0.5 * stack.mT, 0)
    eigenvalues = np.linalg.eigvalsh(symmetric_parts)
    extremes = eigenvalues[:, [0, -1]].tolist()
    n = stack.shape[-1]
    full_rank = Inertia(positive=n, negative=0)

    measured: list[Measurements | None] = [None] * len(arrays)
    for k in np.flatnonzero(is_plain).tolist():
        array = arrays[k]
        precision = precisions[k] or float_type(array.dtype)
        profile = Profile(
            shape=array.shape,
            dtype=array.dtype,
            bad=BadValues(),
            frobenius=norms[k],
            trace=traces[k],
            asymmetry=skews[k] / norms[k],
            precision=precision,
            floor=noise_floor(stack[k], norms[k], precision, array.unit),
        )
        smallest, largest = extremes[k]
        is_definite = profile.symmetric and smallest > profile.floor
        if is_definite and is_plainly_full_rank(smallest, largest_diagonals[k], n, precision):
            measured[k] = Measurements(
                profile, (smallest, largest), eigenvalues[k], inertia=full_rank
            )
    return measured


def _norms(stack: Floats) -> Floats:
    """Return the Frobenius norms [k] of a `stack` [k, n, n]."""
    return np.asarray(np.sqrt(np.einsum("kij,kij->k", stack, stack)), np.float64)
