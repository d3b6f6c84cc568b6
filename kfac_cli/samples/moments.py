"""Each channel's mean and variance."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from kfac_cli.numerics.accumulate import Moments, Range
from kfac_cli.numerics.finite import require_finite
from kfac_cli.samples.rows import Samples, require_same_features, sample_tasks

# sum(x^2) - n mean^2 cancels when the mean is large. It may lose three of float64's 16 digits.
MOST_CANCELLATION = 1e3


def moment_tasks(batches: Sequence[Samples]) -> list[Range[Moments]]:
    """Return tasks that merge to each channel's mean [C] and sum((x - mean)^2) [C]."""
    require_same_features(batches)
    tasks = []
    for samples in batches:
        tasks += sample_tasks(partial(_moments, samples), [samples], samples.grid, samples.features)
    return tasks


def _moments(samples: Samples, start: int, stop: int) -> Moments:
    """Return the moments of the samples [start, stop). Raise if one holds NaN or Inf."""
    rows = samples.rows(start, stop, checked=False).astype(np.float64)
    count = stop - start

    # The short formula saves a pass, so it is tried first.
    mean = np.dot(np.ones(count), rows) / count
    about_zero = np.einsum("ij,ij->j", rows, rows)
    about_mean = about_zero - count * mean * mean
    if np.isfinite(about_zero).all() and (MOST_CANCELLATION * about_mean >= about_zero).all():
        return Moments(count, mean, about_mean)

    require_finite(rows, samples.array)
    origin = rows[0].copy()  # so that a constant channel has a variance of exactly 0
    rows -= origin
    offset = rows.mean(axis=0)
    rows -= offset
    return Moments(count, origin + offset, np.einsum("ij,ij->j", rows, rows))
