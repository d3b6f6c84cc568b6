"""A negative eigenvalue is found however many features are large, and rounding is let be."""

import numpy as np
import pytest

import kfac_cli as k
from tests.support import gram


def is_indefinite(source, **options):
    return "indefinite" in [finding.rule for finding in k.check(source, **options).findings]


def with_large(matrix, count, scale, dtype=np.float32):
    """Scaling features keeps the signs of the eigenvalues, by Sylvester's law of inertia."""
    scales = np.ones(len(matrix))
    scales[10 : 10 + count] = scale
    return (matrix * np.outer(scales, scales)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1, 3e3, 1e8, 1e12])
@pytest.mark.parametrize("count", [1, 20, 50])
@pytest.mark.parametrize(("place", "value"), [((5, 5), -0.5), ((5, 6), 2.0)])
def test_the_verdict_is_that_of_the_matrix_before_scaling(place, value, count, scale, dtype):
    matrix = gram(64, samples=512)
    assert not is_indefinite(with_large(matrix, count, scale, dtype))
    matrix[place] = matrix[place[::-1]] = value
    assert np.linalg.eigvalsh(matrix)[0] < -0.4
    scaled = with_large(matrix, count, scale, dtype)
    assert is_indefinite(scaled)
    assert k.condition(scaled).rows[0]["status"] == "indefinite"


@pytest.mark.parametrize("count", [1, 50])
def test_the_finding_quotes_no_limit_as_if_it_were_rounding(count):
    matrix = gram(64, samples=512)
    matrix[5, 5] = -0.5
    (finding,) = k.check(with_large(matrix, count, 3e3)).findings
    assert "that is beyond float32 rounding among its" in finding.message
    assert "explains" not in finding.message


@pytest.mark.parametrize("damping", [None, 1e-2, 1e3, 1e9])
def test_the_quick_paths_for_wide_factors_find_it_too(damping):
    matrix = gram(1000, samples=8000)
    assert not is_indefinite(with_large(matrix, 400, 3e3), damping=damping)
    matrix[5, 5] = -0.5
    assert is_indefinite(with_large(matrix, 400, 3e3), damping=damping)


def test_a_diagonal_factor():
    values = np.array([1e20, -0.5, *[1.0] * 20])
    assert is_indefinite({"A_diagonal": values, "G": gram(2)})
    values[1] = -1e-9
    assert not is_indefinite({"A_diagonal": values, "G": gram(2)})


@pytest.mark.parametrize("dead", [1, 3, 30])
@pytest.mark.parametrize("how", ["rebuilt", "centred"])
def test_a_diagonal_that_rounding_made_negative(how, dead):
    seen = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = np.float32(rng.normal(size=(200, 64)) * 10 ** rng.uniform(-1, 1, 64))
        x[:, rng.choice(64, dead, replace=False)] = rng.random() if how == "centred" else 0
        matrix = x.T @ x / len(x)
        if how == "centred":
            matrix -= np.outer(x.mean(axis=0), x.mean(axis=0))
        else:
            values, vectors = np.linalg.eigh(matrix)
            # What a solver that works in float32 leaves of each eigenvalue.
            values += np.float32(1e-7 * values[-1] * rng.uniform(-1, 1, 64))
            matrix = (vectors * values) @ vectors.T
        seen += matrix.diagonal().min() < 0
        assert not is_indefinite(matrix)
    assert seen
