import math

import numpy as np
import pytest

from kfac_cli.numerics.divergence import excursions, is_back


def places(losses):
    return [(rise.before, rise.first, rise.end) for rise in excursions(list(losses))]


def learning(count, noise, seed):
    """A loss that falls from 4 towards 2, with noise in proportion to it."""
    scatter = noise * np.random.default_rng(seed).standard_normal(count)
    return (2 + 2 * np.exp(-20 * np.arange(count) / count)) * np.exp(scatter)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([2.5, 2.4, 2.3, 3.6], [(2, 3, None)]),
        ([2.6, 2.45, 2.47, 2.4, 2.41, 3.4], [(4, 5, None)]),
        ([2.5, 2.4, 2.3, 3.6, 2.25], [(2, 3, 4)]),
        ([2.5, 2.4, math.nan, math.nan], [(1, 2, None)]),
        ([2.5, 2.4, -math.inf, 2.3], [(1, 2, 3)]),
        ([math.nan, math.nan], [(-1, 0, None)]),
        ([2.64, 2.6, 2.71, 2.93, 3.1, 3.2, 3.3, 3.3], [(1, 4, None)]),
        ([2.5, 1e4], [(0, 1, None)]),
        ([1.6, 11.8, 11.6, 10.4, 10.4, 10.4, 10.4, 10.4], [(0, 1, None)]),
        ([0.69, 0.4, 0.28, 0.22, 0.19, 0.69, 0.7, 0.69], [(4, 5, None)]),
    ],
)
def test_short_series(losses, expected):
    assert places(losses) == expected


@pytest.mark.parametrize(
    "losses",
    [
        [],
        [2.0],
        [0.0, 0.0, 0.0],
        [2.442, 2.395, 2.446, 2.438],  # all of a short past's progress, but only 2%
        [0.004, 0.002, 0.001, 0.05],
        [0.05, 0.02, 0.6],  # single batches
        [0.7, *[0.0003] * 30, 0.34, 0.0003, 0.3],  # bursts near zero
        [11.0, *np.linspace(3.0, 2.8, 30), *np.linspace(3.4, 3.3, 30)],  # harder data
    ],
)
def test_healthy_series(losses):
    assert places(losses) == []


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.5])
def test_noise_alone_is_no_divergence(noise):
    for seed in range(10):
        assert [end for *_, end in places(learning(400, noise, seed)) if end is None] == []


@pytest.mark.parametrize("seed", range(5))
def test_a_rise_smaller_than_the_noise_shows_when_it_lasts(seed):
    losses = learning(2000, 0.3, seed)
    losses[1500:] *= 2
    before, _, end = places(losses)[-1]
    assert end is None
    assert 1470 <= before <= 1510


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_rise_is_dated_from_its_foot(seed):
    losses = learning(400, 0.005, seed)
    losses[200:] += np.linspace(0, 2, 200)
    [(before, first, end)] = places(losses)
    assert (190 <= before <= 210, first > 255, end) == (True, True, None)


def test_an_earlier_change_of_data_is_not_the_start_of_the_fault():
    losses = learning(400, 0.005, 0)
    losses[150:] *= 1.08
    losses[380:] = math.nan
    [(before, first, end)] = places(losses)
    assert (375 <= before <= 379, first, end) == (True, 380, None)


def test_is_back():
    assert is_back([2.5, 2.4, 9.0, 2.45], 2)
    assert not is_back([2.5, 2.4, 9.0, 2.9], 2)
    assert not is_back([2.5, 2.4, 2.3, math.nan], 2)


def test_a_spike_must_stand_out_from_the_noise_after_it():
    falling = [4.0 - 0.02 * step + 0.01 * (-1) ** step for step in range(40)]
    quiet = [3.0 + 0.01 * (-1) ** step for step in range(30)]
    noisy = [2.9 + 0.4 * (-1) ** step for step in range(1, 31)]
    assert [rise.first for rise in excursions([*falling, 4.0, *quiet])] == [40]
    assert excursions([*falling, 4.0, *noisy]) == []
    assert excursions([*falling, *noisy[:15], 3.6]) == []
