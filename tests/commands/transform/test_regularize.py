import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import DATA, gram, load_h5, noise, save, save_h5

SINGULAR = gram(30, 10, dtype=np.float32)


def test_the_file_as_written_passes_the_gate(kfac):
    save(m=SINGULAR)
    row = kfac("regularize m.npy --max-condition 1e6 -o k.npy --json").row
    assert row["condition_before"] == "inf"
    assert 5e5 < row["condition_after"] <= 1e6
    assert kfac("condition k.npy --max-condition 1e6").code == 0
    row = kfac("regularize m.npy --min-eigenvalue 1e-6 -o e.npy --json").row
    assert (
        float(kfac("condition e.npy --field min_eigenvalue").out) == row["min_eigenvalue"] >= 1e-6
    )


def test_a_large_margin_is_warned_of(kfac):
    save(m=SINGULAR)
    assert "--dtype float64" in kfac("regularize m.npy --min-eigenvalue 1e-12").err
    widened = kfac("regularize m.npy --min-eigenvalue 1e-12 --dtype float64").err
    assert "warning" not in widened
    assert "--precision float32" in widened


def test_everything_else_is_copied(kfac):
    weight, stack = noise(6, 6), np.stack([gram(3), np.zeros((3, 3))])
    arrays = {"fc/A": SINGULAR, "fc/G": gram(3), "w": weight, "s": stack, "step": 7, "note": "hi"}
    save_h5("in.h5", arrays | {"skipped": np.zeros((2, 2)), "conv1d": noise(64, 2, 2)})
    with h5py.File("in.h5", "a") as file:
        file.attrs["run"], file["fc"].attrs["kind"], file["fc/A"].attrs["min_eigenvalue"] = (
            "r",
            "l",
            5,
        )
        file.create_group("config").attrs["lr"] = 0.1
    result = kfac("regularize in.h5 --min-eigenvalue 0.01 --exclude skipped -o out.h5 --json")
    assert list(result.named) == ["fc/A", "fc/G", "s/0", "s/1"]
    assert "weights" in result.err
    before, after = load_h5("in.h5"), load_h5("out.h5")
    for name in ("fc/G", "w", "step", "note", "skipped", "conv1d"):
        assert_array_equal(after[name], before[name])
    assert_allclose(after["s"], [stack[0], 0.01 * np.eye(3)])
    with h5py.File("out.h5") as file:
        assert (file.attrs["run"], file["fc"].attrs["kind"], file["config"].attrs["lr"]) == (
            "r",
            "l",
            0.1,
        )
        attributes = file["fc/A"].attrs
        assert (attributes["min_eigenvalue"], attributes["previous_min_eigenvalue"]) == (0.01, 5)


def test_where_results_go_in_hdf5(kfac):
    save_h5("f.h5", {"fc/A": gram(2), "fc/G": gram(3)})
    kfac("regularize f.h5:fc --damping 1 -o f.h5:damped")
    kfac("regularize f.h5:fc/A --damping 2 -o f.h5:one")
    kfac("regularize f.h5:fc/G --damping 3 -o f.h5 --force")
    found = load_h5("f.h5")
    assert set(found) == {"fc/A", "fc/G", "damped/A", "damped/G", "one"}
    assert_allclose(found["one"], gram(2) + 2 * np.eye(2))
    assert_allclose(found["fc/G"], gram(3) + 3 * np.eye(3))


def test_pi_damping(kfac):
    save_h5("f.h5", {"A": 4 * np.eye(2), "G": np.eye(3)})
    rows = kfac("regularize f.h5 --damping 9 --damping-mode pi --json").rows
    assert [row["min_eigenvalue"] for row in rows] == [4 + 6, 1 + 1.5]


def test_exact_damping_is_for_lone_factors_only(kfac):
    save_h5("f.h5", {"A": np.eye(2), "G": np.eye(3)})
    assert kfac("regularize f.h5 --damping 1 --damping-mode exact").refused("exact")
    assert (
        kfac("regularize f.h5:A --damping 1 --damping-mode exact --json").row["min_eigenvalue"] == 2
    )


def test_a_damping_lost_in_rounding_is_warned_of(kfac):
    save(m=np.diag(np.float32([1e5, 2e5])))
    assert "--dtype float64" in kfac("regularize m.npy --damping 1e-3").err


def test_from_a_layout_only_the_scaled_factors_are_written(kfac):
    dump = DATA / "kronfluence/factors_bf16"
    assert "--precision bfloat16" in kfac("regularize --damping 0 -o out.safetensors", dump).err
    result = kfac("compare out.safetensors --rtol 1e-6 --json", dump)
    assert (result.code, len(result.rows)) == (0, 8)


@pytest.mark.parametrize(
    ("matrix", "flags", "words"),
    [
        (np.eye(2), "", ["--min-eigenvalue"]),
        (np.eye(2), "--min-eigenvalue 2 --max-eigenvalue 1", ["contradict"]),
        (np.eye(2), "--max-condition 0.5", ["--max-condition"]),
        (np.zeros((2, 2)), "--max-condition 10", ["no positive eigenvalue"]),
        (np.diag([1, np.nan]), "--damping 1", ["m.npy", "[1, 1]"]),
        (np.ones((2, 3)), "--damping 1", ["square"]),
    ],
)
def test_refusals_write_nothing(kfac, matrix, flags, words, tmp_path):
    save(m=matrix)
    assert kfac(f"regularize m.npy -o out.npy {flags}").refused(*words)
    assert [path.name for path in tmp_path.iterdir()] == ["m.npy"]
