"""The hints for two sums of outer products that share most of their samples."""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.commands.compare.hint import MatrixHint
from kfac_cli.commands.compare.hints.spectral import descending_spectrum
from kfac_cli.commands.compare.pair import GAP, RESOLVED, UNEXPLAINED, ArrayPair, Counts
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.solvers.dense import all_eigenvalues

# A principal submatrix inherits a low rank and a definite sign, so one this wide is tried first.
SUBMATRIX_WIDTH = 384
# With fewer directions, too few are left beside a wrong one to show that the rest agree.
LOW_RANK_WIDTH = 4
# Below this width the difference of two independent samples is too often definite by chance.
DEFINITE_WIDTH = 6
# What independent samples would show less often than this is not put down to chance.
CHANCE = 1e-4


class _Whitened(NamedTuple):
    """One matrix in the coordinates where another is I."""

    matrix: Floats  # [r, r], over the r directions in which the other is above its noise floor
    noise: float  # what rounding amounts to in these coordinates


def _whiten(pair: ArrayPair, matrix: Floats, by: Floats) -> _Whitened:
    """Return `matrix` in the coordinates where `by` is I.

    Its eigenvalues are the generalised ones of the two. Those of two independent samples are
    spread evenly, whatever the distribution's own spectrum.
    """
    u, values, vt = np.linalg.svd(by, full_matrices=False, hermitian=pair.symmetric)
    floor = pair.floor(by)
    resolved = values > RESOLVED * floor
    roots = np.sqrt(values[resolved])
    whitened = (u[:, resolved] / roots).T @ matrix @ (vt[resolved].T / roots)
    return _Whitened(whitened, floor / values[resolved].min(initial=math.inf))


def _submatrices(pair: ArrayPair) -> tuple[Floats, Floats]:
    """Return the same random rows and columns of actual and of expected."""
    picks = [np.random.default_rng(0).permutation(n)[:SUBMATRIX_WIDTH] for n in pair.actual.shape]
    return pair.actual_values[np.ix_(*picks)], pair.expected_values[np.ix_(*picks)]


class LowRank(MatrixHint):
    """The two matrices differ in only a few directions.

    For a fitted c, actual - c * expected must have at most a third of expected's rank, and at
    most 128, so that most directions agree. Its largest singular value must be thirty times the
    first that is left out. The noise between two independent samples has no such gap.

    Why it matters: A few directions can hold the largest eigenvalues, and so decide the condition
    number and a relative damping.

    Example: One side subtracts the inputs' mean m and the other does not, so their A differ by
    m m^T, which has rank 1.

    What to do: Check whether one side centres its samples, and whether both saw the same ones,
    above all in the last batch.
    """

    name = "low-rank"
    order = 80

    def matrix_cause(self, pair: ArrayPair) -> str | None:
        whitened, noise = _whiten(pair, *_submatrices(pair))
        width = len(whitened)
        if width < LOW_RANK_WIDTH:
            return None
        max_rank = width // 3
        # If most directions agree up to a scale, the median eigenvalue is that scale.
        scale = float(np.median(np.linalg.eigvals(whitened).real))
        departures = np.linalg.svdvals(whitened - scale * np.eye(width))
        rest = departures[max_rank]
        negligible = max(noise, pair.negligible)
        if abs(scale) <= GAP * rest or rest > negligible * abs(scale):
            return None

        values = descending_spectrum(
            pair.actual_values - scale * pair.expected_values, pair.symmetric
        )
        allowed = max(
            pair.negligible * frobenius(pair.actual_values), pair.floor(pair.actual_values)
        )
        tail_norms = np.sqrt(np.cumsum(values[::-1] ** 2))
        rank = int((tail_norms > allowed).sum())
        # A submatrix may have missed the rows that differ, and then it shows nothing at all.
        plausible = departures[0] > GAP * rest or max(pair.actual.shape) > SUBMATRIX_WIDTH
        if not (plausible and 0 < rank <= max_rank and values[0] > GAP * values[rank]):
            return None

        factor = "" if abs(scale - 1) <= negligible else f"{scale:.4g} * "
        usual = "a few wrong samples"
        if rank == 1:
            usual = "a mean that was subtracted, or a wrong sample"
        return f"actual - {factor}expected has rank {rank}: usually {usual}."


class ExtraSamples(MatrixHint):
    """One factor holds all the samples that the other does, and more.

    Each sample adds an outer product, so the difference of the two sums must be positive
    semi-definite, to the noise floor. Recorded counts are multiplied back first. The width must
    be 6 or more, since the difference of narrower independent samples is too often definite by
    chance.

    Why it matters: Positions that take no part in the loss add curvature that the model does not
    have.

    Example: One side sums A over every position of a padded batch, and the other over the real
    tokens alone.

    What to do: Give both sides the same mask for padding and prompts, and check that both expand,
    or both reduce, over positions.
    """

    name = "extra-samples"
    order = 90

    def matrix_cause(self, pair: ArrayPair) -> str | None:
        if pair.actual.shape[0] < DEFINITE_WIDTH or not pair.symmetric:
            return None
        actual = pair.actual_values
        expected = pair.expected_values
        counts = pair.context.counts or Counts(1.0, 1.0)
        actual_has_more, fewer, shares = _overlap(pair)
        if not _is_subset(pair, shares):
            return None

        surplus = counts.actual * actual - counts.expected * expected
        values = all_eigenvalues(surplus if actual_has_more else -surplus)
        floor = counts.actual * pair.floor(actual) + counts.expected * pair.floor(expected)
        if values[0] < -floor or values[-1] < GAP * floor or all_eigenvalues(fewer)[0] < -floor:
            return None
        side = "actual" if actual_has_more else "expected"
        return (
            f"{side} holds all that the other does and more: usually "
            "padding or prompt positions counted on one side, or expand against reduce."
        )


class _Overlap(NamedTuple):
    """How much of the larger of two sums the smaller one makes up."""

    actual_has_more: bool
    fewer: Floats  # a principal submatrix of the smaller sum
    shares: Floats  # its share of the larger in each direction, in ascending order


def _overlap(pair: ArrayPair) -> _Overlap:
    """Return the overlap of two symmetric matrices, with any recorded counts multiplied back."""
    counts = pair.context.counts or Counts(1.0, 1.0)
    actual_trace = counts.actual * np.trace(pair.actual_values)
    actual_has_more = bool(actual_trace > counts.expected * np.trace(pair.expected_values))
    actual_part, expected_part = _submatrices(pair)
    sums = counts.actual * actual_part, counts.expected * expected_part
    more, fewer = sums if actual_has_more else sums[::-1]
    return _Overlap(actual_has_more, fewer, all_eigenvalues(_whiten(pair, fewer, by=more).matrix))


def agree_in_some_directions(pair: ArrayPair) -> bool:
    """Return whether two matrices that fit `extra-samples` all but agree in two directions.

    Common samples do that, where the extra ones do not reach. Of two unrelated matrices, one may
    be the larger in every direction, but it comes so near the other in one at most.
    """
    logs = np.log(_overlap(pair).shares.clip(pair.rtol))
    return bool(GAP * abs(logs[-2]) <= abs(logs[0]))


def _is_subset(pair: ArrayPair, shares: Floats) -> bool:
    """Return whether only common samples can explain `shares`.

    They are the smaller sum's share of the larger in each direction, in ascending order. Those of
    a subset lie between 0 and 1.
    """
    if len(shares) < DEFINITE_WIDTH:
        return False
    if GAP * (shares[-1] - 1) > 1 - shares[0] or shares[-1] < pair.rtol:
        return False
    logs = np.log(shares.clip(pair.rtol))
    spread = logs[-1] - logs[0]
    margin = -logs[-1]  # by which the largest share is below 1
    if margin <= pair.rtol:
        return True
    if not pair.context.counts:
        # Shares that lie close together and far from 1 are a scale, and noise around it.
        return bool(spread > min(margin, math.log(2)))
    # Where one scale leaves no more of the margin than any hint may, it is a scale and not samples.
    return bool(spread > UNEXPLAINED * margin) and not _by_chance(logs, *pair.context.counts)


def _by_chance(logs: Floats, m: float, n: float) -> bool:
    """Return whether independent samples of m and n rows could give d log-shares, all below 0.

    With far more rows on one side they would. The eigenvalues lie on a semicircle of radius 2
    about a centre that the counts set. That they stop `short` of its edge has the chance
    exp(-d^2 short^3 / 24), the large deviation of a random matrix.
    """
    d = len(logs)
    sigma = float(logs.std())
    if min(m, n) < 4 * d:
        centre = abs(m - n) / math.sqrt(d * (m + n))
    elif sigma**2 < min(0.5, math.exp(-12 / d)) * d * (1 / m + 1 / n):
        return False  # far more alike than independent samples are, so they share rows
    else:
        centre = abs(math.log(m / n)) / sigma
    short = max(0.0, 2 - centre)
    return math.exp(-(d**2) * short**3 / 24) > CHANCE
