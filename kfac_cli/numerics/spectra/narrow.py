"""Measures many narrow matrices at once, where one at a time would be all overhead."""

from collections.abc import Sequence

import numpy as np

from kfac_cli.model.arrays import LazyArray
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.precision import float_type, noise_floor
from kfac_cli.numerics.spectra.features import Inertia, is_plainly_full_rank
from kfac_cli.numerics.spectra.measurements import Measurements
from kfac_cli.numerics.spectra.profile import Profile

# The widest that gains, and how many are taken together.
NARROW, TOGETHER = 32, 512


@np.errstate(all="ignore")
def measure_narrow(
    arrays: Sequence[LazyArray], precisions: Sequence[str | None]
) -> list[Measurements | None]:
    """As `measure`, for matrices [n, n] of one width. None for those that need its care."""
    stack = np.array([array.read() for array in arrays], np.float64)
    norms, skews = (np.sqrt(np.einsum("kij,kij->k", x, x)) for x in (stack, stack - stack.mT))
    diagonals = stack.diagonal(axis1=1, axis2=2)
    plain = (norms > 1e-100) & (norms < 1e100) & diagonals.all(axis=1)
    values = np.linalg.eigvalsh(np.where(plain[:, None, None], 0.5 * stack + 0.5 * stack.mT, 0))
    facts = zip(
        norms.tolist(), diagonals.sum(axis=1).tolist(), (skews / norms).tolist(), strict=True
    )
    peaks = diagonals.max(axis=1).tolist()
    found: list[Measurements | None] = [None] * len(arrays)
    for k, (array, (norm, trace, asymmetry)) in enumerate(zip(arrays, facts, strict=True)):
        precision = precisions[k] or float_type(array.dtype)
        floor = noise_floor(stack[k], norm, precision, array.unit)
        profile = Profile(
            shape=array.shape,
            dtype=array.dtype,
            bad=BadValues(),
            frobenius=norm,
            trace=trace,
            asymmetry=asymmetry,
            precision=precision,
            floor=floor,
        )
        smallest, n = float(values[k, 0]), profile.size
        if not (plain[k] and profile.symmetric and smallest > floor):
            continue
        if is_plainly_full_rank(smallest, peaks[k], n, precision):
            found[k] = Measurements.of(profile, values[k])._replace(inertia=Inertia(n, 0))
    return found
