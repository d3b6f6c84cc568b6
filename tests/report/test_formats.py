import csv
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support import gram, save, save_h5

NAMES = ["[bold]x[i]", ":a:", "=1+1", "a|b*c", "e\x1b[31m", "two\nlines", "<b>&é"]


@pytest.fixture
def odd(kfac):
    save_h5("f.h5", dict.fromkeys(NAMES, np.zeros((2, 2))))
    return kfac


@pytest.mark.parametrize("command", ["condition", "inspect", "spectrum", "check"])
def test_names_stay_text_in_the_table(odd, command, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = odd(command, "f.h5").out
    assert all(name in text for name in ["[bold]x[i]", ":a:", r"e\x1b[31m", r"two\nlines"])
    assert "\x1b" not in text


def test_names_stay_text_for_scripts(odd):
    assert set(odd("condition f.h5 --json").named) == set(NAMES)
    assert len(odd("condition f.h5 --field name").out.splitlines()) == len(NAMES)
    rows = list(csv.DictReader(io.StringIO(odd("condition f.h5 --format csv").out)))
    assert {"'=1+1", r"e\x1b[31m"} <= {row["name"] for row in rows}
    markdown = odd("condition f.h5 --format markdown").out
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines()} == {10}
    assert r"a\|b\*c" in markdown
    assert "<b>" not in markdown


def test_junit(odd):
    save(good=np.eye(2), weak=np.diag([1.0, 0]))
    root = ElementTree.fromstring(odd("check f.h5 good.npy weak.npy gone.npy --format junit").out)
    assert root.attrib == {"tests": "10", "failures": "7", "errors": "1"}
    cases = {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}
    assert (cases["<b>&é"], cases["good"], cases["weak"]) == (["failure"], [], ["system-out"])
    assert 'failures="1"' in odd("check weak.npy --strict --format junit").out
    assert 'errors="1"' in odd("check weak.npy --select none --format junit").out


def test_github_annotations(odd):
    lines = odd("check f.h5 --format github").out.splitlines()
    assert len(lines) == len(NAMES)
    assert all(re.fullmatch(r"::error file=f.h5,title=[^:,]+::.+", line) for line in lines)
    assert any("two%0Alines" in line for line in lines)


def test_fields_keep_every_digit(kfac):
    save(m=np.diag([1, 3 / 7]), w=np.ones((2, 3)))
    assert float(kfac("condition m.npy --field min_eigenvalue").out) == 3 / 7
    assert kfac("condition w.npy --field min_eigenvalue").out == "null\n"
    assert kfac("condition w.npy --field condition").out == "inf\n"
    assert kfac("condition m.npy --field conditon").refused("Did you mean condition?")


@pytest.mark.parametrize("columns", [None, 80, 40])
@pytest.mark.parametrize("command", ["condition", "inspect", "spectrum --damping 1"])
def test_no_number_is_cropped(kfac, command, columns, monkeypatch):
    name = "model.encoder.layers.11.attention"
    save_h5(
        "f.h5", {f"{name}/{side}": 1.2345e-108 * gram(5, seed=i) for i, side in enumerate("AG")}
    )
    if columns:
        monkeypatch.setenv("COLUMNS", str(columns))
    text = kfac(command, "f.h5").out
    for row in kfac(command, "f.h5", "--json").rows:
        assert all(f"{v:.4g}" in text for v in row.values() if isinstance(v, float))
        assert row["name"] in text
    assert columns != 80 or max(map(len, text.splitlines())) <= 80


def test_a_small_result_is_shown(kfac):
    save(v=[1.5, -2])
    assert "  1.5   0\n    0  -2\n" in kfac("matrix diag v.npy").out


@pytest.mark.parametrize(
    "line",
    [
        "condition f.h5",
        "inspect f.h5",
        "spectrum f.h5",
        "check f.h5",
        "check f.h5 --field name",
        "check f.h5 --format csv",
        "check f.h5 --format markdown",
        "check f.h5 --format junit",
        "check f.h5 --json",
        "regularize f.h5 --damping 1",
    ],
)
@pytest.mark.parametrize("columns", ["40", "200"])
def test_a_name_is_no_command_to_a_ci_runner(kfac, monkeypatch, line, columns):
    monkeypatch.setenv("COLUMNS", columns)
    names = ["::error::x", "  ::stop-commands::x", "w" * 35 + " ::add-mask::1", "a##[error]b"]
    save_h5("f.h5", dict.fromkeys(names, np.zeros((2, 2))))
    result = kfac(line)
    printed = result.out + result.err
    assert "add-mask" in printed
    assert not re.search(r"^\s*::|##\[", printed, re.M)
    if "--json" in line:
        assert set(result.named) == set(names)
