"""The hints for two matrices that share their eigenvectors, or their eigenvalues.

Each takes a cheap look before a costly one.
"""

import math
from fractions import Fraction

import numpy as np

from kfac_cli.commands.compare.hint import MatrixHint
from kfac_cli.commands.compare.pair import GAP, RESOLVED, UNEXPLAINED, ArrayPair
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import EPS, ROUNDING_STEPS, RTOL
from kfac_cli.numerics.solvers.dense import all_eigenvalues, eigenpairs, singular_values

# Some power maps any one eigenvalue to another, and may nearly map two. Three are evidence.
LEAST_WIDTH = 3
# Random vectors on which two matrices must commute. One could miss by chance.
PROBES = 4
# Towards an exponent of 0 every matrix becomes I, so a fit beyond this or 1 / this says nothing.
MAX_EXPONENT = 50
# An exponent is shown as a fraction up to this denominator, which is Shampoo's for four axes.
MAX_DENOMINATOR = 8


class Damped(MatrixHint):
    """One matrix is the other plus a multiple of the identity.

    The multiple is the mean difference of the two diagonals. The hint is given if adding it makes
    the pair pass, and explains at least nine tenths of the difference. It is also given where
    actual is d I + (1 - d) * expected, as a moving average is that starts from the identity.

    Why it matters: A factor that is saved with its damping is damped twice when it is next used,
    and looks better conditioned than it is.

    Example: One side saves A, and the other A + 0.001 I.

    What to do: Save the factor before it is damped, and check that the damping is not added in
    place.
    """

    name = "damped"
    order = 50

    def matrix_cause(self, pair: ArrayPair) -> str | None:
        rows, columns = pair.actual.shape
        if rows != columns or rows < 2:
            return None
        shift = float((np.diag(pair.actual_values) - np.diag(pair.expected_values)).mean())
        # The norm of shift * I rules most pairs out, with no copy of either.
        is_large_enough = abs(shift) * math.sqrt(rows) >= (1 - UNEXPLAINED) * pair.distance
        if not (is_large_enough and pair.fits(pair.expected_values + shift * np.eye(rows))):
            return _average_from_identity(pair, shift)
        side = "actual" if shift > 0 else "expected"
        return f"{side} has {abs(shift):.3g} I added: usually a damping stored with the factor."


def _average_from_identity(pair: ArrayPair, shift: float) -> str | None:
    """Return the cause if actual = d I + (1 - d) expected, for a d between 0 and 1.

    `shift` is the mean of the diagonal of actual - expected, which is then d (1 - expected's).
    """
    width = pair.actual.shape[0]
    gap = 1 - float(np.diag(pair.expected_values).mean())
    decay = shift / gap if gap else 0.0
    if width < LEAST_WIDTH or not 0 < decay < 1:
        return None
    start = decay * np.eye(width)
    share = (1 - decay) * pair.expected_values
    # Beside a large start any matrix would pass, so the rest must itself be expected's share.
    allowed = max(pair.negligible * frobenius(share), pair.floor(pair.actual_values))
    miss = frobenius(pair.actual_values - start - share)
    if miss > allowed or GAP * allowed > frobenius(share):
        return None
    if not pair.fits(start + share):
        return None
    return (
        f"actual is {decay:.3g} I + {1 - decay:.3g} * expected: usually a moving average that "
        "starts from the identity."
    )


class Power(MatrixHint):
    """One symmetric matrix is a power of the other.

    The two must commute, and differ by more than bfloat16's rounding, which nearly keeps
    eigenvectors too. The exponent is fitted to the logarithms of at least three eigenvalues that
    are well above the noise floor. The hint is given if that power of one passes for the other.

    Why it matters: The exponent sets how far the preconditioner evens out the curvature. With a
    wrong one, training still runs, but with another method.

    Example: Shampoo applies a matrix's factor to the power -1/4, and one side took -1/2.

    What to do: Check the exponent of the root, and whether one side saves a factor where the
    other saves its inverse.
    """

    name = "power"
    order = 70

    def matrix_cause(self, pair: ArrayPair) -> str | None:
        wide_enough = pair.actual.shape[0] >= LEAST_WIDTH
        if not (_beyond_rounding(pair) and wide_enough and pair.symmetric and _commute(pair)):
            return None
        exponent = _exponent(pair, base=pair.expected_values, target=pair.actual_values)
        if exponent is None:
            # Whichever has the wider spectrum has lost more of it to rounding, so both are tried.
            reciprocal = _exponent(pair, base=pair.actual_values, target=pair.expected_values)
            if reciprocal is None:
                return None
            exponent = 1 / reciprocal
        return _describe_power(exponent)


def _beyond_rounding(pair: ArrayPair) -> bool:
    """Return whether the two differ by more than rounding, which nearly keeps a spectrum too."""
    return pair.distance > RTOL["bfloat16"] * pair.norm


def _commute(pair: ArrayPair) -> bool:
    """Return whether the two matrices commute on a few random vectors."""
    actual = pair.actual_values / frobenius(pair.actual_values)
    expected = pair.expected_values / pair.norm
    probes = np.random.default_rng(0).standard_normal((len(actual), PROBES))
    commutator = actual @ (expected @ probes) - expected @ (actual @ probes)
    return frobenius(commutator) <= 2 * pair.rtol


def _exponent(pair: ArrayPair, base: Floats, target: Floats) -> float | None:
    """Return the p for which target = base^p, or None. Both are symmetric, [n, n]."""
    values, vectors = eigenpairs(base)
    target_values = np.einsum("ij,ij->j", vectors, target @ vectors)
    resolved = values > RESOLVED * pair.floor(base)
    resolved &= target_values > RESOLVED * pair.floor(target)
    if resolved.sum() < LEAST_WIDTH:
        return None
    logs = np.log(values[resolved])
    target_logs = np.log(target_values[resolved])
    # A logarithm is the surer, the further its number is above the rounding of the largest.
    errors = values[-1] / values[resolved] + target_values.max() / target_values[resolved]
    weighted_logs = errors**-2 * logs
    exponent = float(weighted_logs @ target_logs / (weighted_logs @ logs))
    if not 1 / MAX_EXPONENT < abs(exponent) < MAX_EXPONENT:
        return None
    # Rounding moves each eigenvalue by a share of the largest, and the power magnifies that.
    powers = values.clip(0) ** exponent
    rounded_powers = (values.clip(0) + EPS[pair.precision] * values[-1]) ** exponent
    one_step = frobenius(rounded_powers - powers) / frobenius(powers)
    # A sound factor has gathered several such steps. The cap keeps a near-singular one, whose power
    # rounding may move by any amount, from fitting everything.
    rtol = min(ROUNDING_STEPS * one_step, RTOL["bfloat16"])
    return exponent if pair.fits((vectors * powers) @ vectors.T, target, rtol) else None


def _describe_power(exponent: float) -> str:
    """Return the cause for actual = expected^exponent, as a fraction if one is within 1%."""
    fraction = Fraction(exponent).limit_denominator(MAX_DENOMINATOR)
    is_fraction = abs(fraction - exponent) < 1e-2 * abs(exponent)
    if is_fraction and fraction == -1:
        return "one is the inverse of the other."
    shown = str(fraction) if is_fraction else f"{exponent:.3g}"
    off_by = f"{max(abs(exponent), 1 / abs(exponent)):.3g}"
    if exponent < 0:
        off_by += " and a sign"
    return f"actual is expected to the power {shown}: usually a root's exponent, off by {off_by}."


class Rotated(MatrixHint):
    """The two matrices have the same singular values, in different bases.

    The singular values must pass, and must not all be equal, since any two orthogonal matrices
    share theirs. A random change to a matrix of width n moves them 1 / sqrt(n) as far as it moves
    the entries, so they must be thirty times closer than that.

    Why it matters: The result has the right norm and points the wrong way, so no check of its
    size shows the fault.

    Example: EK-FAC rotates a gradient into the eigenbasis and rescales it, and one side does not
    rotate it back.

    What to do: Check that each rotation is undone, with Q where Q^T was applied.
    """

    name = "rotated"
    order = 100

    def matrix_cause(self, pair: ArrayPair) -> str | None:
        shape = pair.actual.shape
        if not (_beyond_rounding(pair) and min(shape) >= LEAST_WIDTH and pair.same_norm):
            return None
        actual = descending_spectrum(pair.actual_values, pair.symmetric)
        expected = descending_spectrum(pair.expected_values, pair.symmetric)
        if expected[0] - expected[-1] <= GAP * pair.negligible * expected[0]:
            return None
        by_chance = pair.distance / math.sqrt(max(shape))
        if GAP * frobenius(actual - expected) <= by_chance and pair.fits(actual, expected):
            return "they have the same singular values: usually a result left in the eigenbasis."
        return None


def descending_spectrum(matrix: Floats, symmetric: bool) -> Floats:
    """Return the singular values of `matrix` [m, n], the largest first."""
    copy = matrix.copy()
    values = np.abs(all_eigenvalues(copy)) if symmetric else singular_values(copy)
    return np.sort(values)[::-1]
