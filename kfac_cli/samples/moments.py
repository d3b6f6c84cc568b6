"""Each channel's mean and variance."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from kfac_cli.numerics.accumulate import Moments, Range
from kfac_cli.numerics.finite import require_finite
from kfac_cli.samples.rows import Samples, require_same_features, sample_tasks


def moment_tasks(batches: Sequence[Samples]) -> list[Range[Moments]]:
    require_same_features(batches)
    return [
        task
        for samples in batches
        for task in sample_tasks(
            partial(_moments, samples), [samples], samples.grid, samples.features
        )
    ]


def _moments(samples: Samples, start: int, stop: int) -> Moments:
    rows, count = samples.rows(start, stop, checked=False).astype(np.float64), stop - start
    mean, raw = np.dot(np.ones(count), rows) / count, np.einsum("ij,ij->j", rows, rows)
    squares = raw - count * mean * mean
    # The short formula saves a pass, and stands only where it has lost under three digits.
    if not (np.isfinite(raw).all() and (1e3 * squares >= raw).all()):
        require_finite(rows, samples.array)
        origin = rows[0].copy()  # so that a constant channel has a variance of exactly 0
        rows -= origin
        rows -= (offset := rows.mean(axis=0))
        mean, squares = origin + offset, np.einsum("ij,ij->j", rows, rows)
    return Moments(count, mean, squares)
