"""The hints `rescaled` and `reshaped`, and `where`: each fires when it should, and only then."""

import numpy as np
import pytest

import kfac_cli
from kfac_cli.model import arrays
from kfac_cli.model.arrays import InMemory
from kfac_cli.numerics.differences.reshaped import Reshaped
from tests.support import DATA, gram, noise, save

H, W = gram(12), noise(8, 11)
D = np.geomspace(0.5, 4, 12)


def row_of(actual, expected, **options):
    (row,) = kfac_cli.compare(actual, expected, **options).rows
    return row


def changed(array, *places):
    copy = array.copy()
    for place in places:
        copy[place] += 1 + noise(*array.shape, seed=7)[place] ** 2
    return copy


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (D[:, None] * H * D, H, "from 0.50 to 4.0"),
        (np.pad(D[:, None] * H * D, 1), np.pad(H, 1), "from 0.50 to 4.0"),
        (np.outer(*[np.where(np.arange(12) == 3, 9, 1)] * 2) * H, H, "from 1.0 to 9.0"),
        (H * D, H, "each column of actual is expected's times a scale, from 0.50 to 4.0"),
        (D[:8, None] * W, W, "each row of actual"),
        (D[:8, None] * W * D[:11], W, "each row and column"),
        (np.stack([H, D[:, None] * H * D]), np.stack([H, H]), "D expected D"),
    ],
)
def test_rescaled_fires_and_misses_once_something_else_differs(actual, expected, words, dtype):
    row = row_of(actual.astype(dtype), expected.astype(dtype))
    assert row["hint"] == "rescaled"
    assert words in row["cause"]
    spoilt = actual * (1 + 0.1 * noise(*actual.shape, seed=5))
    assert row_of(spoilt.astype(dtype), expected.astype(dtype))["hint"] is None


def test_matrices_that_any_scales_would_fit_are_not_rescaled():
    u, v = 1 + noise(2, 12) ** 2
    assert row_of(np.diag(u), np.diag(v))["hint"] != "rescaled"
    assert row_of(np.outer(u, u), np.outer(v, v))["hint"] != "rescaled"
    assert row_of(np.outer(u, v), np.outer(v, u**2))["hint"] != "rescaled"


def independent_pairs(width, trials):
    """Yield factors, gradients and squared gradients, of two samples of one distribution."""
    rng = np.random.default_rng(width)
    for trial in range(trials):
        mixing = rng.standard_normal((width, width)) * (1, 0.5, 0.1)[trial % 3] ** np.arange(width)
        rows = rng.standard_normal((2, (1, 3, 30, 3000)[trial // 3 % 4], width)) @ mixing.T
        rows = np.maximum(rows + 1, 0) if trial // 12 % 2 else rows
        yield rows.mT @ rows / rows.shape[1]
        gradients = rows.mT @ (rows @ mixing) / rows.shape[1]
        yield gradients
        yield (gradients / (np.abs(gradients).max() or 1)) ** 2


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("width", [2, 3, 4, 5, 8, 24])
def test_independent_pairs_are_neither_rescaled_nor_reshaped(dtype, width):
    for pair in independent_pairs(width, 24):
        actual, expected = pair.astype(dtype)
        row = row_of(actual, expected)
        assert row["hint"] != "rescaled"
        if row["status"] == "different":
            assert row_of(actual.ravel(), expected)["hint"] != "reshaped"


@pytest.mark.parametrize(("twin", "hint"), [("bad", "rescaled"), ("good", None)])
def test_a_hessian_from_before_a_smoothing_scale(twin, hint):
    case = DATA / "cases/per_channel_scale"
    result = kfac_cli.compare(case / twin / "hessian.safetensors", case / "reference.safetensors")
    assert (result.passed, result.rows[0]["hint"]) == (hint is None, hint)
    assert ("0.56 to 5.0" in str(result)) == (twin == "bad")


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(120,), (6, 20), (3, 2, 20), (1, 120)])
def test_reshaped(kfac, monkeypatch, shape, order):
    monkeypatch.setattr(arrays, "BLOCK", 7)
    kernel = noise(6, 5, 2, 2)
    save(a=kernel.reshape(shape).copy(order), e=kernel.copy(order), b=noise(*shape, seed=1))
    row = kfac("compare a.npy e.npy --json").row
    assert (row["status"], row["hint"]) == ("shape", "reshaped")
    assert "With --reshape" in kfac("compare a.npy e.npy").out
    assert kfac("compare a.npy e.npy --reshape").code == 0
    assert kfac_cli.compare("e.npy", "a.npy", reshape=True).passed
    assert kfac("compare b.npy e.npy --reshape --json").row["status"] == "different"


def test_reshape_passes_neither_a_transpose_nor_another_size():
    assert not kfac_cli.compare(W.T, W, reshape=True).passed
    assert row_of(W[1:], W, reshape=True)["status"] == "shape"


def test_any_box_of_a_reshaped_array():
    values = noise(5, 4, 6)
    view = Reshaped(InMemory(values), (3, 8, 5))
    rng = np.random.default_rng(0)
    for _ in range(100):
        box = tuple(slice(*sorted(rng.integers(0, n + 1, 2))) for n in view.shape)
        np.testing.assert_array_equal(view.read(box), values.reshape(3, 8, 5)[box])


@pytest.mark.parametrize("block", [16, 2**19])
@pytest.mark.parametrize(
    ("expected", "places", "rows", "columns", "words"),
    [
        (W, [np.s_[[1, 4]]], [1, 4], None, "rows 1, 4."),
        (W, [np.s_[:, 10]], None, [10], "column 10."),
        (W, [np.s_[:, :10]], None, list(range(10)), "every column but 10."),
        (W, [np.s_[2:4, 5]], [2, 3], [5], "rows 2, 3 of column 5."),
        (H, [np.s_[3], np.s_[:, 3]], [3], [3], "row 3 and column 3."),
        (np.pad(H, (0, 9)), [np.s_[3, :12], np.s_[:12, 3]], [3], [3], "row 3 and column 3."),
        (np.stack([W, W]), [np.s_[1, 6]], [6], None, "row 6."),
        (W[0], [np.s_[7]], [7], None, "entry 7."),
    ],
)
def test_where(monkeypatch, block, expected, places, rows, columns, words):
    monkeypatch.setattr(arrays, "BLOCK", block)
    result = kfac_cli.compare(np.float32(changed(expected, *places)), expected)
    assert result.rows[0]["where"] == {"rows": rows, "columns": columns}
    assert f"the difference lies in {words}" in str(result)


def test_a_difference_that_is_everywhere_has_no_where():
    other = gram(12, seed=1)
    tiny = np.outer(*[np.geomspace(1, 1e-9, 12)] * 2)
    assert row_of(H, H)["where"] is None
    assert row_of(other, H)["where"] is None
    assert row_of(H + np.eye(12), H)["where"] is None
    # Dead features, tiny ones, and an error that only just fails.
    assert row_of(np.pad(other, 1), np.pad(H, 1))["where"] is None
    assert row_of(tiny * other, tiny * H)["where"] is None
    row = row_of(W + 1.5e-4 * noise(8, 11, seed=3), W, rtol=1.2e-4)
    assert (row["status"], row["where"]) == ("different", None)
