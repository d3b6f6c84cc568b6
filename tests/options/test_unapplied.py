from pathlib import Path

import numpy as np
import pytest

import kfac_cli as k
from tests.support import save_h5

CONFIG = """
[tool.kfac]
damping = 100
max-condition = 10
strict = true
format = "csv"

[[tool.kfac.overrides]]
select = "fc"
precision = "bfloat16"
"""


@pytest.fixture
def files(kfac):
    save_h5("f.h5", {"fc/A": np.diag([100.0, 1]), "fc/G": np.eye(2)})
    Path("c.toml").write_text(CONFIG)


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("condition f.h5", "damping, format, max-condition, precision"),
        ("spectrum f.h5", "damping, format, precision"),
        ("inspect f.h5", "format, precision"),
        ("compare f.h5 f.h5", "format, precision"),
        ("regularize f.h5 --min-eigenvalue 2", "damping, format, max-condition, precision"),
        ("precondition f.h5:fc/G f.h5:fc", "damping, format, precision"),
        ("matrix ema f.h5 f.h5 --decay 0.5", "format, precision"),
    ],
)
def test_a_command_names_its_own_options_that_the_file_sets_in_vain(kfac, files, line, keys):
    result = kfac(f"{line} --config c.toml --json")
    assert result.code == 0
    assert result.rows == kfac(f"{line} --json").rows
    (warning,) = [text for text in result.err.splitlines() if text.startswith("warning: c.toml")]
    assert warning.endswith(f"did not apply {keys}.")


def test_python_is_not_told_of_keys_for_printing(files):
    (warning,) = k.condition("f.h5", config="c.toml").messages("warning")
    assert warning.endswith("did not apply damping, max-condition, precision.")


def test_keys_of_other_commands_give_no_warning(kfac, files):
    Path("c.toml").write_text("[tool.kfac]\nstrict = true")
    result = kfac("condition f.h5 --config c.toml")
    assert result.code == 0
    assert "warning" not in result.err


@pytest.mark.parametrize("command", ["inspect m.npy", "matrix ema m.npy m.npy --decay 0.5"])
def test_a_precision_that_has_no_effect_is_accepted_and_said_to_have_none(kfac, command):
    np.save("m.npy", np.eye(2) / 3)
    result = kfac(f"{command} --json --precision bfloat16")
    assert result.code == 0
    assert result.out == kfac(f"{command} --json").out
    assert "Has no effect" in kfac(f"{command} --help").out
