"""A finding names a cause, or advises a damping, only where the arrays show it."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.support import DATA, gram, noise, save_h5, soap, with_spectrum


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


def evidence(kfac, line):
    return [x["message"] for x in kfac(f"{line} --json").json["findings"]]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda w: w + 0.04, "all are 0.04 too high"),
        (lambda w: w - 0.5, "all are 0.5 too low"),
        (lambda w: w * 64, "all are 64 times too large"),
        (lambda w: w / 8, "all are 8 times too small"),
        (lambda w: np.roll(w, 1), "fit it in another order"),
        (lambda w: w**2, "rounding explains"),
    ],
)
def test_wrong_eigenvalues_are_explained_by_what_fits(kfac, spoil, said):
    factor = with_spectrum([1, 2, 4, 7, 9])
    values, basis = np.linalg.eigh(factor)
    save_h5("f.h5", {"fc/A": factor, "fc/QA": basis, "fc/eigenvalues_A": spoil(values)})
    (message,) = evidence(kfac, "check f.h5")
    assert said in message
    assert ("order" in message) == ("order" in said)


def test_a_damping_added_in_place_is_counted(kfac):
    line = f"check {DATA}/cases/damping_added_in_place/inverse.pt"
    messages = evidence(kfac, line)
    assert len(messages) == 2
    assert all("0.04 too high, 40 times the recorded damping" in message for message in messages)


def test_a_root_of_nearly_its_first_factor_is_not_another_power(kfac):
    assert kfac(f"check {DATA}/cases/zero_head/shampoo_step10.pt --strict").code == 0


def experts(scales):
    arrays = {f"experts.{i}.weight": noise(3, 4, seed=i) for i in range(len(scales))}
    return arrays | {f"experts.{i}.input_scale": np.array([x]) for i, x in enumerate(scales)}


def test_an_idle_expert_s_scale_is_no_divergence(kfac):
    np.savez("m.npz", **experts([2.0, 3.0, np.nan, np.nan]))
    out = kfac("check m.npz").out
    assert "saw no token" in out
    assert "diverge" not in out


@pytest.mark.parametrize(("spoilt", "diverged"), [(1, False), (2, True)])
def test_divergence_is_named_only_where_nan_has_spread(kfac, spoilt, diverged):
    arrays = experts([2.0, 3.0, 4.0])
    for i in range(spoilt):
        arrays[f"experts.{i}.weight"][0, 0] = np.nan
    np.savez("m.npz", **arrays)
    result = kfac("check m.npz")
    assert (result.code, "diverge" in result.out, "token" in result.out) == (1, diverged, False)
