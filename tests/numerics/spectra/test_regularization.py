import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kfac_cli as k
from kfac_cli.model.arrays import InMemory
from kfac_cli.numerics.solvers import dense
from kfac_cli.numerics.spectra.regularization import Bounds, regularize
from tests.support import gram, noise, with_spectrum


def clamp_densely(matrix, low, high=np.inf):
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return (vectors * np.clip(values, low, high)) @ vectors.T


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(10))
def test_clamping_twice_equals_clamping_once(seed, dtype):
    matrix = noise(12, 12, seed=seed, dtype=dtype)
    once = k.eigenvalue_regularization(matrix, 0.1)
    assert_allclose(once, clamp_densely(matrix.astype(float), 0.1), atol=50 * np.finfo(dtype).eps)
    assert_array_equal(k.eigenvalue_regularization(once, 0.1), once)


@pytest.mark.parametrize("wide", [8, 1000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "bounds",
    [
        Bounds(0),
        Bounds(1e-20),
        Bounds(1e-6),
        Bounds(100),
        Bounds(max_eigenvalue=0.3),
        Bounds(0.1, 0.3),
        Bounds(0.25, 0.25),
        Bounds(max_condition=1),
        Bounds(max_condition=1.0000001),
        Bounds(max_condition=1e6),
        Bounds(max_condition=1e18),
        Bounds(1e-9, 1e-3, 100),
    ],
    ids=str,
)
def test_bounds_hold_after_rounding(bounds, dtype, wide, monkeypatch):
    monkeypatch.setattr(dense, "WIDE", wide)
    for seed in range(4):
        matrix = gram(40, 25, seed, dtype)
        written = regularize(InMemory(matrix), bounds, 0, dtype).matrix
        low, *_, high = np.linalg.eigvalsh(written.astype(float))
        assert written.dtype == dtype
        # Whether an eigenvalue of 0 is within a bound of 0 is for rounding to say.
        doubt = 1e-14 if np.array_equal(written, matrix) else 0
        assert bounds.least - doubt <= low <= high <= bounds.most
        if bounds.max_condition:
            assert k.condition_number_svd_approx(written) <= bounds.max_condition
        floor = bounds.floor(np.linalg.eigvalsh(matrix.astype(float))[-1])
        expected = clamp_densely(matrix.astype(float), floor, bounds.most)
        assert_allclose(written, expected, atol=(1e-5 if dtype == "float32" else 1e-7) * high)


@pytest.mark.parametrize(
    "lowest",
    [np.linspace(1e-4, 9e-4, 10), np.zeros(20), np.full(70, 1e-5), -np.logspace(-8, -4, 5)],
    ids=["spread", "repeated", "more than a block", "negative"],
)
def test_a_few_low_eigenvalues_need_no_full_decomposition(lowest, monkeypatch):
    matrix = with_spectrum(np.concatenate([lowest, np.logspace(-2.5, 0, 1600 - len(lowest))]))
    monkeypatch.delattr(dense, "eigenpairs")
    assert_allclose(
        k.eigenvalue_regularization(matrix, 1e-3), clamp_densely(matrix, 1e-3), atol=1e-11
    )


def test_many_low_eigenvalues_fall_back_on_the_full_decomposition():
    matrix = gram(1024, 400)
    assert_allclose(
        k.eigenvalue_regularization(matrix, 1e-3), clamp_densely(matrix, 1e-3), atol=1e-10
    )
