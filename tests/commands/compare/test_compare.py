import numpy as np
import pytest

from kfac_cli.model import arrays
from tests.support import DATA, gram, noise, save, save_h5

M = noise(5, 5)
NANS = np.full((2, 2), np.nan)


@pytest.mark.parametrize(
    ("actual", "expected", "flags", "status"),
    [
        ([1e-20], [2e-20], "", "different"),
        (1e-9 * np.eye(2), np.zeros((2, 2)), "", "different"),
        (np.ones((2, 2)), np.ones((1, 2)), "", "shape"),
        (NANS, NANS, "", "non-finite"),
        (NANS, NANS, "--equal-nan", "equal"),
        ([np.inf, 1], [-np.inf, 1], "--equal-nan", "non-finite"),
        ([np.inf, 1], [np.inf, 2], "--equal-nan", "different"),
        (M, M, "", "equal"),
        (M * (1 + 1e-6), M, "", "different"),
        (np.float32(M * (1 + 1e-6)), M, "", "close"),
        (1e-200 * M * (1 + 1e-6), 1e-200 * M, "", "different"),
        (1e200 * M * (1 + 1e-8), 1e200 * M, "", "close"),
        ([1.5e308], [-1.5e308], "", "different"),
        ([2**62 + 1], [2**62], "", "different"),
        (np.uint8([1]), np.uint8([2]), "--atol 1", "close"),
        (M + 1e-9, M, "--tolerance 1e-12", "different"),
        (
            np.pad([1.0], (0, 9999)),
            np.pad([1.0], (0, 9999), constant_values=5e-5),
            "--rtol 1e-4",
            "different",
        ),
        (3 * M, M, "--up-to-scale", "close"),
        (-3 * M, M, "--up-to-scale", "different"),
        (0 * M, M, "--up-to-scale", "different"),
    ],
)
def test_status(kfac, actual, expected, flags, status):
    save(a=actual, e=expected)
    result = kfac(f"compare a.npy e.npy --json {flags}")
    assert result.row["status"] == status
    assert result.code == (status not in ("equal", "close"))


@pytest.mark.parametrize(
    ("actual", "hint"),
    [
        (64 * M, "scaled"),
        (-M, "scaled"),
        (64 * M + noise(5, 5, seed=1), None),
        (M.T, "transposed"),
        (M.T + 0.1, None),
        (np.pad(M, (0, 1), constant_values=1), "bias"),
        (M[:, :-1], "bias"),
        (M[:, 1:], None),
        (np.pad(M, (0, 2)), None),
        (M * (1 + 3e-3 * noise(5, 5, seed=1)), "rounding"),
        (M * (1 + 1e-1 * noise(5, 5, seed=1)), None),
    ],
)
def test_hints_and_their_near_misses(kfac, actual, hint):
    save(a=actual, e=M)
    result = kfac("compare a.npy e.npy --json")
    assert (result.code, result.row["hint"]) == (1, hint)


@pytest.mark.parametrize("order", ["C", "F"])
def test_errors_and_scale_over_many_blocks(kfac, order, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 16)
    expected = noise(30, 20)
    actual = expected.copy(order)
    actual[7:12] *= 3
    save(a=actual, e=expected)
    row = kfac("compare a.npy e.npy --json").row
    assert row["max_abs_error"] == np.abs(actual - expected).max()
    assert row["relative_error"] == pytest.approx(
        np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    )
    assert row["scale"] == pytest.approx((actual * expected).sum() / (expected**2).sum())


def test_name_by_name_within_groups(kfac):
    save_h5("f.h5", {"x/same": M, "x/new": M, "y/same": M, "y/old": M})
    rows = kfac("compare f.h5:x f.h5:y --only-differences --json").named
    assert {name: row["status"] for name, row in rows.items()} == {"new": "extra", "old": "missing"}
    assert kfac("compare f.h5:x f.h5:y --select same").code == 0
    assert kfac("compare f.h5:x f.h5:y --select none").refused("matched")


def test_one_factor_for_all_layers_is_said_once(kfac):
    dumps = DATA / "curvlinops/kfac_onebatch_doubled.pt", DATA / "curvlinops/kfac_onebatch.pt"
    assert {(r["hint"], round(r["scale"], 6)) for r in kfac("compare --json", *dumps).rows} == {
        ("scaled", 2)
    }
    assert kfac("compare", *dumps).out.count("actual = 2 * expected") == 1


@pytest.mark.parametrize(("divisor", "agrees"), [(8, True), (7, False)])
def test_scales_that_cancel(kfac, divisor, agrees):
    save_h5("e.h5", {"fc/A": gram(3), "fc/G": gram(4)})
    save_h5("a.h5", {"fc/A": 8 * gram(3), "fc/G": gram(4) / divisor})
    result = kfac("compare a.h5 e.h5")
    assert (result.code, "the product agrees" in result.out) == (1, agrees)
