import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import load_h5, noise, save, save_h5

M, V = noise(3, 3), noise(4)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("kron m.npy wide.npy", np.kron(M, M[:2])),
        ("diag v.npy", np.diag(V)),
        ("symmetrize m.npy", (M + M.T) / 2),
        ("clamp v.npy --min -0.1 --max 0.2", np.clip(V, -0.1, 0.2)),
        ("ema m.npy t.npy --decay 0.9", 0.9 * M + 0.1 * M.T),
    ],
)
def test_results(kfac, line, expected):
    save(m=M, t=M.T, v=V, wide=M[:2])
    row = kfac(f"matrix {line} -o out.npy --json").row
    assert_allclose(np.load("out.npy"), expected)
    assert (row["shape"], row["frobenius"]) == (
        list(expected.shape),
        pytest.approx(np.linalg.norm(expected)),
    )


def test_ema_goes_name_by_name(kfac):
    save_h5("f.h5", {"old/A": M, "old/G": V, "new/A": 3 * M, "new/G": 3 * V, "part/A": M})
    kfac("matrix ema f.h5:old f.h5:new --decay 0.5 -o f.h5:old --force")
    assert_allclose(load_h5("f.h5")["old/G"], 2 * V)
    assert kfac("matrix ema f.h5:old f.h5:part --decay 0.5").refused("G", "missing")
    assert kfac("matrix ema f.h5:old f.h5:new --decay 1.1").refused("--decay")


def test_a_clamp_holds_in_float32(kfac):
    save(v=np.float32([0, 1]))
    kfac("matrix clamp v.npy --min 0.7 --max 0.8 -o out.npy")
    low, high = np.load("out.npy").tolist()
    assert 0.7 <= low < 0.7000001
    assert 0.7999999 < high <= 0.8


@pytest.mark.parametrize(
    ("stored", "flags", "written"),
    [
        ("f2", "", "f4"),
        ("f4", "", "f4"),
        ("i2", "", "f8"),
        ("?", "", "f8"),
        ("f8", "--dtype float32", "f4"),
    ],
)
def test_result_types(kfac, stored, flags, written):
    save(m=np.eye(2, dtype=stored))
    result = kfac(f"matrix symmetrize m.npy -o out.h5 {flags}")
    assert load_h5("out.h5")["m"].dtype == written
    assert ("--precision float16" in result.err) == (stored == "f2")


@pytest.mark.parametrize("value", [1e30, 1e-30])
def test_a_result_outside_float32_is_refused(kfac, value):
    save(m=np.float32([[value]]))
    assert kfac("matrix kron m.npy m.npy").refused("--dtype float64")
