"""A finding names a cause, or advises a damping, only where the arrays show it."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.support import gram, noise, save_h5, soap


def findings(kfac, line):
    return [(x["rule"], x["name"]) for x in kfac(f"{line} --json").json["findings"]]


def with_large_features(width, scale):
    scales = np.ones(width)
    scales[[3, 7]] = scale, scale / 2
    return gram(width, 4 * width) * np.outer(scales, scales)


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
def test_features_that_lift_a_relative_damping_are_named(kfac, mode):
    save_h5("f.h5", {"fc/A": with_large_features(40, 1000), "fc/G": gram(5, 50)})
    line = f"check f.h5 --relative-damping 0.01 --damping-mode {mode}"
    assert findings(kfac, line) == [("flat", "fc/A")]
    assert "features 3, 7 hold" in kfac(line).out


@pytest.mark.parametrize(
    ("scale", "damping"),
    [(30, "--relative-damping 0.01"), (1000, "--relative-damping 1e-6"), (1000, "--damping 0.01")],
)
def test_large_features_that_swamp_nothing_are_quiet(kfac, scale, damping):
    save_h5("f.h5", {"H": with_large_features(40, scale)})
    assert findings(kfac, f"check f.h5 {damping}") == []


def test_bounds_do_not_hide_features_that_lift_the_damping(kfac):
    save_h5("f.h5", {"H": with_large_features(1000, 3000)})
    assert findings(kfac, "check f.h5 --relative-damping 0.01") == [("flat", "H")]


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
@pytest.mark.parametrize("damping", ["--damping 0", "--damping 0.1", "--relative-damping 0.1"])
@pytest.mark.parametrize("depth", [(), (2,)])
def test_a_zero_factor_gets_one_finding_and_no_damping(kfac, mode, damping, depth):
    a = np.broadcast_to(gram(4, 40), (*depth, 4, 4))
    save_h5("f.h5", {"fc/A": a, "fc/G": np.zeros((*depth, 3, 3))})
    line = f"check f.h5 {damping} --damping-mode {mode} --max-condition 1e6"
    assert findings(kfac, line) == [("zero", "fc/G")]
    assert "is gone" not in kfac(line).out


def test_no_damping_is_advised_for_a_dead_member_of_a_stack(kfac):
    save_h5("f.h5", {"H": np.stack([gram(3, 30), np.zeros((3, 3))])})
    result = kfac("check f.h5 --damping 0 --json")
    assert [(x["rule"], x["damping"]) for x in result.json["findings"]] == [
        ("not-invertible", None)
    ]
    assert "is gone" not in kfac("check f.h5 --damping 0").out


def test_an_optimiser_s_singular_factors_are_only_counted(kfac):
    # One gradient [12, 9] leaves the wider factor with rank 9.
    gradient = noise(12, 9)
    factors = [np.float32(gradient @ gradient.T), np.float32(gradient.T @ gradient)]
    state = soap(1)
    state["state"][0] |= {"GG": factors, "Q": [np.linalg.eigh(m)[1] for m in factors]}
    state["state"][0]["exp_avg"] = np.zeros((12, 9))
    Path("opt.pkl").write_bytes(pickle.dumps(state))
    result = kfac("check opt.pkl --strict")
    assert result.code == 0
    assert "The optimiser has 1 singular factor, which its epsilon covers." in result.out
