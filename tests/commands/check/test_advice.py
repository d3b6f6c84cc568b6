"""Advice on damping is of the kind that was given, and following it works."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.support import gram, noise, save_h5, with_spectrum

SICK = with_spectrum([-0.05, 1, 1, 2])


def advice(text):
    return re.search(r"With (--\S+ \S+), not-invertible is gone", text)[1]


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
def test_advice_under_a_relative_damping_is_relative(kfac, mode):
    # The large layer passes at 0.01, and would fail at the absolute damping that the small needs.
    large = 1e6 * with_spectrum([-1e-3, 1, 1, 2])
    save_h5("f.h5", {"small/A": SICK, "small/G": np.eye(2), "large/A": large, "large/G": np.eye(2)})
    line = f"check f.h5 --ignore indefinite --damping-mode {mode}"
    failed = kfac(f"{line} --relative-damping 0.001")
    assert (failed.code, "--damping " in failed.out) == (1, False)
    assert advice(failed.out).startswith("--relative-damping")
    assert kfac(f"{line} {advice(failed.out)}").code == 0
    finding = kfac(f"{line} --relative-damping 0.001 --json").json["findings"][0]
    least = 0.05 / np.trace(SICK) * 4
    assert 1.25 <= finding["relative_damping"] / (least**2 if mode == "pi" else least) <= 2.5


def test_no_relative_damping_is_advised_for_a_zero_matrix(kfac):
    save_h5("f.h5", {"zero": np.zeros((3, 3)), "sick": SICK})
    result = kfac("check f.h5 --relative-damping 0.01")
    findings = kfac("check f.h5 --relative-damping 0.01 --json").json["findings"]
    assert [(f["rule"], f["damping"]) for f in findings if f["name"] == "zero"] == [("zero", None)]
    assert "zero: at damping" not in result.out


def test_the_closing_advice_is_no_lower_than_a_layer_s_own_damping(kfac):
    save_h5("f.h5", {"small": SICK, "large": 100 * SICK})
    override = "[[tool.kfac.overrides]]\nselect = 'large'\ndamping = 9"
    Path("c.toml").write_text(f"[tool.kfac]\ndamping = 1e-3\nignore = 'indefinite'\n{override}")
    line = "check f.h5 --config c.toml"
    assert kfac(f"{line} {advice(kfac(line).out)}").code == 0


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
def test_precondition_advises_a_relative_damping(kfac, mode):
    save_h5("f.h5", {"fc/A": 1e4 * SICK, "fc/G": gram(3)})
    np.save("grad.npy", noise(3, 4))
    line = f"precondition grad.npy f.h5 --damping-mode {mode}"
    advised = re.search(r"(--\S+ \S+) works", kfac(f"{line} --relative-damping 1e-4").err)[1]
    assert advised.startswith("--relative-damping")
    assert kfac(f"{line} {advised}").code == 0
