"""What `check` says of the arrays beside the factors, and what its last line counts."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, gram, noise, save_h5


@pytest.mark.parametrize("key", ["fc1.weight", "fc1.bias", "fc2.weight"])
def test_a_nan_parameter_has_its_layer(kfac, key):
    layers = {"fc1": {"A": gram(5), "G": gram(3)}, "fc2": {"A": gram(3), "G": gram(3)}}
    model = {"fc1.weight": noise(3, 4), "fc1.bias": noise(3), "fc2.weight": noise(3, 3)}
    model[key].flat[0] = np.nan
    dump = {"model": model, "preconditioner": {"steps": 9, "layers": layers}}
    Path("f.pkl").write_bytes(pickle.dumps(dump))
    arrays = {f"{name}/{side}": sides[side] for name, sides in layers.items() for side in sides}
    save_h5("f.h5", arrays | {f"model/{name}": array for name, array in model.items()})
    for path in "f.pkl", "f.h5":
        result = kfac("check --json", path)
        assert result.findings["non-finite", f"model/{key}"]["layer"] == key[:3]
        assert result.named[f"model/{key}"]["layer"] == key[:3]


def test_a_count_that_is_used_is_not_called_passed_over(kfac):
    arrays = {"fc.H": gram(16, 5), "fc.nsamples": np.int64(5)}
    save_h5("f.h5", arrays)
    result = kfac("check f.h5")
    assert "it saw 5 samples" in result.out
    assert "passed over" not in result.err

    save_h5("f.h5", arrays | {"other.nsamples": np.int64(7), "q.H": gram(4), "q.n": 2.5})
    assert kfac("check f.h5").err.rstrip().endswith(": other.nsamples, q.n.")


def test_a_layer_with_a_spoilt_factor_is_counted(kfac):
    sick = ROOT / "sample_data" / "sick.h5"
    assert "Checked 6 factors, 3 layers." in kfac("check", sick).out
    assert "Checked 5 factors, 2 layers." in kfac("check --exclude fc2/G", sick).out


@pytest.mark.parametrize("options", ["", "--curvature ekfac", "--curvature ekfac --damping 1e-3"])
def test_a_layer_with_corrected_eigenvalues_is_counted_once(kfac, options):
    kfac("factors --ekfac -o f.h5", ROOT / "sample_data" / "walkthrough" / "step.h5")
    assert ", 2 layers." in kfac(f"check f.h5 {options}").out


def test_the_table_of_a_wide_norm_layer_stays_short(kfac):
    np.savez("f.npz", **{"ln/F": np.stack([gram(2, 1, seed=seed) for seed in range(1000)])})
    result = kfac("check f.npz")
    assert "singular (1000)" in result.out
    assert len(result.out.splitlines()) < 20
