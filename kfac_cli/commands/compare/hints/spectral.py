"""The hints that treat the two as matrices. Each takes a cheap look before a costly one."""

import math
from fractions import Fraction

import numpy as np

from kfac_cli.commands.compare.hints.pair import ArrayPair, of_matrices
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import EPS, RTOL
from kfac_cli.numerics.solvers.dense import all_eigenvalues, eigenpairs, singular_values

# A low rank and a definite sign are inherited by a principal submatrix, so that is tried first.
SAMPLE = 384
# A direction counts if it stands this far above the noise floor.
RESOLVED = 10
# What a hint points at must be this many times what it leaves. Sampling noise has no such gap.
GAP = 30
# Below this width the difference of two independent samples is too often definite by chance.
DEFINITE_WIDTH = 6


@of_matrices
def damped(pair: ArrayPair) -> str | None:
    if not 1 < len(pair.a) == pair.a.shape[1]:
        return None
    gaps = np.diag(pair.a) - np.diag(pair.e)
    shift = float(gaps.mean())
    # A multiple of I is all of the difference, or else the two need not be copied to see that.
    if abs(shift) * math.sqrt(len(gaps)) < 0.9 * pair.distance:
        return None
    if not pair.fits(pair.e + shift * np.eye(len(gaps))):
        return None
    which = "actual" if shift > 0 else "expected"
    return f"{which} has {abs(shift):.3g} I added: usually a damping stored with the factor."


def _beyond_rounding(pair: ArrayPair) -> bool:
    """Rounding, too, nearly keeps eigenvectors and eigenvalues."""
    return pair.distance > RTOL["bfloat16"] * pair.norm


@of_matrices
def power(pair: ArrayPair) -> str | None:
    if not (_beyond_rounding(pair) and len(pair.a) > 2 and pair.symmetric):
        return None
    a, e = pair.a / frobenius(pair.a), pair.e / pair.norm
    probes = np.random.default_rng(0).standard_normal((len(a), 4))
    if frobenius(a @ (e @ probes) - e @ (a @ probes)) > 2 * pair.rtol:
        return None
    # Whichever has the wider spectrum has lost more of it to rounding, so both are tried as base.
    exponent = _exponent(pair, pair.e, pair.a) or 1 / (_exponent(pair, pair.a, pair.e) or math.inf)
    if not exponent:
        return None
    near = Fraction(exponent).limit_denominator(8)
    shown = str(near) if abs(near - exponent) < 1e-2 * abs(exponent) else f"{exponent:.3g}"
    if shown == "-1":
        return "one is the inverse of the other."
    inverted = " and a sign" * (exponent < 0)
    by = max(abs(exponent), 1 / abs(exponent))
    usual = f"usually a root's exponent, off by {by:.3g}{inverted}"
    return f"actual is expected to the power {shown}: {usual}."


def _exponent(pair: ArrayPair, base: Floats, target: Floats) -> float | None:
    """The p for which target = base^p."""
    values, vectors = eigenpairs(base)
    along = np.einsum("ij,ij->j", vectors, target @ vectors)
    clear = (values > RESOLVED * pair.floor(base)) & (along > RESOLVED * pair.floor(target))
    if clear.sum() < 3:
        return None
    x, y = np.log(values[clear]), np.log(along[clear])
    # A logarithm is the surer, the further its number is above the rounding of the largest.
    weights = (values[-1] / values[clear] + along.max() / along[clear]) ** -2
    p = float((weights * x) @ y / ((weights * x) @ x))
    if not 0.02 < abs(p) < 50:
        return None
    # Rounding moves each eigenvalue by a share of the largest, and the power magnifies that.
    powers = values.clip(0) ** p
    blur = frobenius((values.clip(0) + EPS[pair.precision] * values[-1]) ** p - powers)
    rtol = min(8 * blur / frobenius(powers), RTOL["bfloat16"])
    return p if pair.fits((vectors * powers) @ vectors.T, target, rtol) else None


def _sample(pair: ArrayPair) -> tuple[Floats, Floats]:
    picks = [np.random.default_rng(0).permutation(n)[:SAMPLE] for n in pair.a.shape]
    return pair.a[np.ix_(*picks)], pair.e[np.ix_(*picks)]


def _whitened(pair: ArrayPair, matrix: Floats, by: Floats) -> tuple[Floats, float]:
    """`matrix` in coordinates where `by` is I, over its resolved directions, and its noise there.

    Its eigenvalues are the generalised ones of the two. Those of two independent samples are
    spread evenly, whatever the distribution's own spectrum.
    """
    u, s, vt = np.linalg.svd(by, full_matrices=False, hermitian=pair.symmetric)
    kept = s > RESOLVED * (floor := pair.floor(by))
    root = np.sqrt(s[kept])
    return (u[:, kept] / root).T @ matrix @ (vt[kept].T / root), floor / s[kept].min(
        initial=math.inf
    )


def _spectrum(pair: ArrayPair, matrix: Floats) -> Floats:
    """Descending singular values."""
    values = (
        np.abs(all_eigenvalues(matrix.copy())) if pair.symmetric else singular_values(matrix.copy())
    )
    return np.sort(values)[::-1]


@of_matrices
def low_rank(pair: ArrayPair) -> str | None:
    white, noise = _whitened(pair, *_sample(pair))
    if len(white) < 4:
        return None
    most = len(white) // 3
    c = float(np.median(np.linalg.eigvals(white).real))
    off, limit = np.linalg.svdvals(white - c * np.eye(len(white))), max(noise, pair.rtol / 10)
    if abs(c) <= GAP * off[most] or off[most] > limit * abs(c):
        return None
    values = _spectrum(pair, pair.a - c * pair.e)
    allowed = max(pair.rtol / 10 * frobenius(pair.a), pair.floor(pair.a))
    rank = int((np.sqrt(np.cumsum(values[::-1] ** 2)) > allowed).sum())
    # The sample may have missed the rows that differ, and then it shows nothing at all.
    seen = off[0] > GAP * off[most] or max(pair.a.shape) > SAMPLE
    if not (seen and 0 < rank <= most and values[0] > GAP * values[rank]):
        return None
    factor = "" if abs(c - 1) <= limit else f"{c:.4g} * "
    usual = "a mean that was subtracted, or a wrong sample" if rank == 1 else "a few wrong samples"
    return f"actual - {factor}expected has rank {rank}: usually {usual}."


@of_matrices
def extra_samples(pair: ArrayPair) -> str | None:
    if len(pair.a) < DEFINITE_WIDTH or not pair.symmetric:
        return None
    m, n = pair.context.counts or (1.0, 1.0)
    sign = 1 if m * np.trace(pair.a) > n * np.trace(pair.e) else -1
    a, e = _sample(pair)
    more, fewer = (m * a, n * e)[::sign]
    if not _is_subset(pair, all_eigenvalues(_whitened(pair, fewer, more)[0])):
        return None
    difference = sign * (m * pair.a - n * pair.e)
    floor = m * pair.floor(pair.a) + n * pair.floor(pair.e)
    values = all_eigenvalues(difference)
    if values[0] < -floor or values[-1] < GAP * floor or all_eigenvalues(fewer)[0] < -floor:
        return None
    return (
        f"{'actual' if sign > 0 else 'expected'} holds all that the other does and more: usually "
        "padding or prompt positions counted on one side, or expand against reduce."
    )


def _is_subset(pair: ArrayPair, shares: Floats) -> bool:
    """Can only common samples explain one side's `shares` of the other, by direction?"""
    d = len(shares)
    if d < DEFINITE_WIDTH or GAP * (shares[-1] - 1) > 1 - shares[0] or shares[-1] < pair.rtol:
        return False
    logs = np.log(shares.clip(pair.rtol))
    spread, margin = logs[-1] - logs[0], -logs[-1]
    if margin <= pair.rtol:
        return True
    if not pair.context.counts:
        # Shares that lie close together and far from 1 are a scale, and noise around it.
        return bool(spread > min(margin, math.log(2)))
    return bool(spread > 0.1 * margin) and not _by_chance(logs, *pair.context.counts)


def _by_chance(logs: Floats, m: float, n: float) -> bool:
    """Could independent samples of m and n rows give these logs of shares, all below 0?

    With far more rows on one side they would. The eigenvalues lie on a semicircle of radius 2
    about a centre that the counts set. That they stop `short` of its edge has the chance
    exp(-d^2 short^3 / 24), the large deviation of a random matrix.
    """
    d, sigma = len(logs), float(logs.std())
    if min(m, n) < 4 * d:
        centre = abs(m - n) / math.sqrt(d * (m + n))
    elif sigma**2 < min(0.5, math.exp(-12 / d)) * d * (1 / m + 1 / n):
        return False  # far more alike than independent samples are, so they share rows
    else:
        centre = abs(math.log(m / n)) / sigma
    return math.exp(-(d**2) * max(0.0, 2 - centre) ** 3 / 24) > 1e-4


@of_matrices
def rotated(pair: ArrayPair) -> str | None:
    if not (_beyond_rounding(pair) and min(pair.a.shape) > 2 and pair.same_norm):
        return None
    mine, theirs = _spectrum(pair, pair.a), _spectrum(pair, pair.e)
    # Any two orthogonal matrices have the same singular values.
    if theirs[0] - theirs[-1] <= GAP * pair.rtol * theirs[0] / 10:
        return None
    # A random change moves the singular values 1 / sqrt(n) as far as it moves the entries.
    near = GAP * frobenius(mine - theirs) <= pair.distance / math.sqrt(max(pair.a.shape))
    if not (near and pair.fits(mine, theirs)):
        return None
    return "they have the same singular values: usually a result left in the eigenbasis."
