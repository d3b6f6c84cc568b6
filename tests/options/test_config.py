from pathlib import Path

import numpy as np
import pytest

from tests.support import save_h5

CONFIG = """
[tool.kfac]
max-condition = 10
ignore = ["singular"]

[[tool.kfac.overrides]]
select = "héad*"
max-condition = 1e3

[[tool.kfac.overrides]]
select = ["fc"]
damping = 100
"""


@pytest.fixture
def check(kfac):
    steep = np.diag([100.0, 1])
    save_h5("f.h5", {"conv/A": steep, "héad/A": steep, "fc/A": steep, "fc/G": steep})

    def run(config, flags=""):
        Path("c.toml").write_bytes(config if isinstance(config, bytes) else config.encode())
        return kfac(f"check f.h5 --config c.toml {flags}")

    return run


@pytest.mark.parametrize("text", [CONFIG, "\ufeff" + CONFIG, CONFIG.replace("\n", "\r\n")])
def test_thresholds_by_layer(check, text):
    assert set(check(text, "--json").findings) == {("max-condition", "conv/A")}


def test_flags_win(check):
    assert check(CONFIG, "--max-condition 101").code == 0
    assert len(check(CONFIG, "--max-condition 50 --damping 0 --json").findings) == 4
    flat = "[tool.kfac]\nstrict = true\ndamping = 1e9\nformat = 'csv'"
    assert (check(flat).code, check(flat, "--no-strict").code) == (1, 0)
    assert check(flat).out.startswith("source,name")
    assert check(flat, "--json").json["command"] == "check"


def test_the_stricter_limit_holds_for_a_layer(check):
    override = "[[tool.kfac.overrides]]\nselect = '{}'\nmax-condition = {}\n".format
    config = override("fc/A", 10) + override("fc/G", 1e9)
    assert set(check(config, "--json --damping-mode exact").findings) == {("max-condition", "fc")}


def test_an_override_that_matches_nothing_is_pointed_out(check):
    assert "typo*" in check(CONFIG.replace("héad*", "typo*")).err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.kfac]\nmax_condition = 1", ["max_condition", "Did you mean max-condition?"]),
        ("[[tool.kfac.overrides]]\nselect = 'a'\ndampng = 1", ["Did you mean damping?"]),
        ("[[tool.kfac.overrides]]\ndamping = 1", ["select"]),
        ("[tool.kfac]\nignore = ['flatt']", ["Did you mean flat?"]),
        ("[tool.kfac]\ndamping = '1'", ["damping must be a number"]),
        ("[tool.kfac]\ndamping = nan", ["damping"]),
        ("[tool.kfac]\ndamping-mode = 'e'", ["factor, pi, exact"]),
        ("damping = 1", ["[tool.kfac]"]),
        ("[tool.kfac", ["TOML"]),
        ("[tool.kfac]\ndamping =\xa01", ["line 2", r"\xa0"]),
        (CONFIG.encode("utf-16"), ["UTF-8"]),
    ],
)
def test_a_bad_config_names_its_fault(check, text, words):
    assert check(text).refused("c.toml", *words)
