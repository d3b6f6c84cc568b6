import numpy as np
import pytest

from tests.support import dense_layer, gram, noise, save, save_h5


@pytest.mark.parametrize(
    ("matrix", "condition", "status", "gate"),
    [
        (np.diag([4.0, 1]), 4, "ok", 0),
        (np.diag([1.0, -1]), 1, "indefinite", 1),
        (np.diag([2.0, -1, 0]), "inf", "indefinite", 1),
        (np.ones((3, 3)), "inf", "singular", 1),
        (np.zeros((2, 2)), "inf", "singular", 1),
        (np.diag(np.float32([1, 2**-24])), 2**24, "near-singular", 1),
        (np.diag([1, 2.0**-24]), 2**24, "ok", 1),
        (np.array([[5]]), 1, "ok", 0),
        (np.array([[0.0, 2], [1, 0]]), 2, "ok", 0),
        (np.array([[0.0, 2], [0, 0]]), "inf", "singular", 1),
        (np.array([[3.0, 0, 0], [0, 1, 0]]), 3, "ok", 0),
        (np.array([[1, np.nan], [0, 1]]), "nan", "non-finite", 1),
        (1e200 * np.diag([4.0, 1]), 4, "ok", 0),
        (1e-200 * np.diag([4.0, 1]), 4, "ok", 0),
    ],
)
def test_value_status_and_gate(kfac, matrix, condition, status, gate):
    save(m=matrix)
    result = kfac("condition m.npy --json")
    assert result.code == 0
    assert (result.row["condition"], result.row["status"]) == (pytest.approx(condition), status)
    assert (result.row["min_eigenvalue"] is None) != np.array_equal(matrix, matrix.T)
    assert kfac("condition m.npy --max-condition 100").code == gate


def test_the_row_describes_the_damped_matrix(kfac):
    save(m=np.diag([3.0, -0.5]))
    row = kfac("condition m.npy --damping 1 --json").row
    assert [row[k] for k in ("condition", "min_eigenvalue", "status")] == [8, 0.5, "ok"]


def test_precision_widens_the_floor(kfac):
    save(m=np.diag([1, -1e-3]))
    assert kfac("condition m.npy --field status").out == "indefinite\n"
    assert kfac("condition m.npy --field status --precision bfloat16").out == "singular\n"


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
@pytest.mark.parametrize("samples", [3, 40])
def test_layers_match_the_dense_product(kfac, mode, samples):
    a, g = gram(5, samples), 0.01 * gram(4, seed=1)
    save_h5("f.h5", {"fc/A": a, "fc/G": g, "lone/G": g})
    result = kfac(f"condition f.h5 --layers --damping 1e-3 --damping-mode {mode} --json")
    values = np.linalg.eigvalsh(dense_layer(a, g, 1e-3, mode))
    assert (result.row["name"], result.row["size"]) == ("fc", 20)
    assert result.row["condition"] == pytest.approx(values[-1] / values[0], rel=1e-9)
    assert result.row["min_eigenvalue"] == pytest.approx(values[0], rel=1e-9)
    assert result.json["parameters"]["damping_mode"] == mode
    assert "lone/G" in result.err


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
@pytest.mark.parametrize(
    ("a", "g", "condition", "status"),
    [
        ([1, 0], [1, 1], "inf", "singular"),
        ([-1, -2], [-1, -2], "inf", "indefinite"),
        ([1, np.inf], [1, 1], "nan", "non-finite"),
        ([1e200, 1e191], [1e200, 1e191], 1e18, "ok"),
    ],
)
def test_layer_status(kfac, a, g, condition, status, mode):
    save(A=np.diag(a), G=np.diag(g))
    row = kfac("condition A.npy G.npy --layers --json --damping-mode", mode).row
    assert (row["condition"], row["status"]) == (pytest.approx(condition), status)


def test_names_pairs_and_selection(kfac):
    eye, stack = np.eye(2), np.stack([np.eye(2)] * 2)
    arrays = {"l10_A": eye, "l10_G": eye, "l2.a": eye, "l2.g": eye, "s/A": stack, "s/G": stack}
    save_h5("f.h5", arrays | {"bias": np.ones(3), "w": noise(2, 3)})

    def names(line):
        return kfac(f"condition --field name {line}").out.split()

    assert names("f.h5 --layers") == ["l2", "l10", "s/0", "s/1"]
    assert names("f.h5 --layers --select l2") == ["l2"]
    assert names("f.h5 --select s* --exclude */1") == ["s/A/0", "s/G/0"]
    assert names("f.h5:/s/G/1 f.h5:w") == ["s/G/1", "w"]
    assert "passed over 2 arrays" in kfac("condition f.h5").err
    assert kfac("condition f.h5 --select zzz").refused("matched", "zzz")


def test_one_bad_source_does_not_hide_the_others(kfac):
    save(good=np.eye(2))
    save_h5("none.h5", {"v": np.ones(3)})
    for other in ("gone.npy", "none.h5"):
        result = kfac("condition good.npy --field name --max-condition 10", other)
        assert result.refused(other)
        assert result.out == "good\n"
