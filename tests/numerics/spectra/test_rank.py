"""Rank, and what is said of it, do not depend on the scale of a feature."""

import ml_dtypes
import numpy as np
import pytest

import kfac_cli as k
from tests.support import gram, noise, save_h5, with_spectrum


def rescaled(matrix, scale, dtype=np.float32, feature=7):
    scales = np.ones(len(matrix))
    scales[feature] = scale
    return (matrix * np.outer(scales, scales)).astype(dtype)


def counts(matrix, **options):
    (row,) = k.spectrum(matrix, **options).rows
    return row["rank"], row["negative"]


def with_zero_diagonal():
    matrix = np.eye(64)
    matrix[6:8, 6:8] = [[0, 1], [1, 1]]
    return matrix


@pytest.mark.parametrize("scale", [1e-9, 1 / 3000, 1, 3000, 1e9])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        (gram(64), (64, 0)),
        (gram(64, samples=10), (10, 0)),
        (with_spectrum([-1.0] * 3 + [0] * 21 + [2] * 40), (40, 3)),
        (with_zero_diagonal(), (63, 1)),
    ],
    ids=["full", "ten samples", "indefinite", "zero diagonal"],
)
def test_the_counts_are_those_of_the_matrix_before_scaling(matrix, expected, dtype, scale):
    assert counts(rescaled(matrix, scale, dtype)) == expected


def test_rank_grows_with_the_samples():
    x = noise(200, 64, dtype="f4")
    x[:, 7] *= 3000
    assert [counts(x[:n].T @ x[:n])[0] for n in (5, 30, 200)] == [5, 30, 64]


def test_a_layer_a_diagonal_and_a_matrix_that_is_nearly_symmetric():
    layer = {"A": rescaled(gram(64), 3000), "G": gram(4, samples=2)}
    assert counts(layer, layers=True) == (128, 0)
    assert counts({"A_diagonal": np.array([1e30, 1, 0]), "G": np.eye(1)}, layers=True) == (2, 0)
    assert counts(rescaled(gram(64) + 1e-3 * noise(64, 64), 3000)) == (64, None)


def test_a_large_feature_is_named_and_few_samples_are_not_blamed(kfac):
    save_h5("f.h5", {"m": rescaled(gram(64), 3000)})
    (finding,) = k.check("f.h5").findings
    assert finding.rank == 64
    assert "feature 7 holds 99.99% of the trace" in finding.message
    assert "few samples" not in finding.message
    assert "feature 7" in kfac("spectrum f.h5").err


@pytest.mark.parametrize("scale", [1 / 3000, 1, 3000])
def test_few_samples_are_blamed_at_any_scale(scale):
    (finding,) = k.check(rescaled(gram(64, samples=10), scale)).findings
    assert (finding.rank, "has seen few samples" in finding.message) == (10, True)


@pytest.mark.parametrize(("width", "damping"), [(64, None), (64, 20.0), (1000, None), (1000, 20.0)])
def test_a_large_feature_does_not_hide_a_negative_eigenvalue(width, damping):
    def rules(smallest):
        matrix = rescaled(with_spectrum([smallest] + [1.0] * (width - 1)), 3000)
        findings = k.check(matrix, damping=damping).findings
        return [f.rule for f in findings if f.severity == "error"]

    assert rules(-0.1) == ["indefinite"]
    assert rules(0.0) == []
