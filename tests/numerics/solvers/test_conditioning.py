import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfac_cli as k
from kfac_cli.model.arrays import InMemory
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.solvers import dense as solver
from kfac_cli.numerics.solvers import extremes
from kfac_cli.numerics.spectra.measure import measure
from tests.support import gram, with_spectrum

N = 160
EPS = np.finfo(float).eps


def spectra():
    index = np.arange(1.0, N + 1)
    for power in range(0, 16):
        yield f"condition 1e{power}", np.logspace(0, -power, N)
    yield "power law", index**-1.5
    yield "linear", index
    yield "two repeated values", np.where(index < 50, 1, 1e-4)
    yield "a cluster at the bottom", np.where(index < 50, 1 / index, 1e-4 * (1 + 1e-7 * index))
    yield "a cluster at the top", np.where(index > 50, 1 / index, 1 + 1e-7 * index)
    yield "one just under the rest", np.where(index == 1, 1 - 5e-6, 1)
    yield "one just over the rest", np.where(index == 1, 1 + 5e-6, 1)
    yield "half rank", np.where(index < 80, 1 / index, 0)
    yield "rank one", 1.0 * (index == 1)
    yield "slightly negative", np.where(index < 150, 1 / index, -1e-7)
    yield "indefinite", np.where(index < 150, 1 / index, -1e-3)
    yield "negative definite", -index


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("label", "eigenvalues"), list(spectra()), ids=[name for name, _ in spectra()]
)
def test_the_fast_path_agrees_with_the_dense_one(label, eigenvalues, dtype, monkeypatch):
    monkeypatch.setattr(solver, "WIDE", 8)
    for seed, (damping, dead) in enumerate([(0, 0), (1e-3, 0), (0, 3), (1e-6, 3)]):
        matrix = InMemory(np.pad(with_spectrum(eigenvalues, seed), (dead, 0)).astype(dtype))
        fast = measure(matrix, Damping(damping)).damped(damping)
        dense = measure(matrix, Damping(damping), complete=True).damped(damping)
        limit = 4 * EPS * np.linalg.norm(eigenvalues)
        assert fast.status == dense.status
        assert fast.high == pytest.approx(dense.high, rel=1e-8, abs=limit)
        assert fast.low == pytest.approx(dense.low, rel=1e-6, abs=limit)
        assert fast == measure(matrix, Damping(damping)).damped(damping)


def test_a_wide_factor_takes_the_fast_path():
    found = measure(InMemory(with_spectrum(np.arange(1.0, 1101) ** -1.0)))
    assert found.extremes == pytest.approx([1 / 1100, 1], rel=1e-9)
    assert found.eigenvalues is None


@pytest.mark.parametrize("budget", ["PLAIN_STEPS", "INVERSE_STEPS", "FACTORISATIONS"])
def test_an_unsettled_iteration_falls_back_on_the_dense_solver(budget, monkeypatch):
    monkeypatch.setattr(solver, "WIDE", 8)
    monkeypatch.setattr(extremes, "ROUGH_WIDTH", 0)  # from a good guess, one step can settle
    monkeypatch.setattr(extremes, budget, int(budget != "FACTORISATIONS"))
    values = np.linspace(1, 2, 300)
    assert measure(InMemory(with_spectrum(values))).eigenvalues == pytest.approx(values)


def test_giving_up_leaves_the_matrix_as_it_was():
    matrix = with_spectrum(np.linspace(-1, 2, 300))
    original = matrix.copy()
    assert extremes.extremes(matrix, np.linalg.norm(matrix), 1e-12, 0, None) is None
    assert_array_equal(matrix, original)


@pytest.mark.parametrize("wide", [8, 1000])
@pytest.mark.parametrize("scale", [1e-200, 1e-30, 1, 1e50, 1e200])
def test_the_condition_number_ignores_scale_and_rotation(scale, wide, monkeypatch):
    monkeypatch.setattr(solver, "WIDE", wide)
    for seed in range(3):
        matrix = scale * with_spectrum(np.logspace(0, -5, 20), seed)
        assert k.condition_number_svd_approx(matrix) == pytest.approx(1e5, rel=1e-8)


def test_a_matrix_that_is_not_symmetric_goes_by_singular_values(monkeypatch):
    monkeypatch.setattr(solver, "WIDE", 8)
    matrix = np.triu(gram(12))
    assert k.condition_number_svd_approx(matrix) == pytest.approx(np.linalg.cond(matrix))
