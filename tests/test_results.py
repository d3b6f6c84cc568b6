"""`factors`, `fisher` and `regularize` from Python, and results as sources and in notebooks."""

import pickle
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kfac_cli
from kfac_cli.commands.reference import factors as factors_command
from kfac_cli.commands.reference.options import FactorsOptions
from kfac_cli.report.notebook import MOST_ROWS
from kfac_cli.runtime.context import COMMAND_LINE
from tests.support import ROOT, load_h5

WALKTHROUGH = ROOT / "sample_data/walkthrough"
RECORDING = WALKTHROUGH / "step.h5"
rng = np.random.default_rng(0)
INPUTS = rng.standard_normal((6, 4, 3))
GRADS = rng.standard_normal((6, 4, 2))


def test_factors_of_arrays_need_no_file_and_no_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", pytest.fail)
    mask = np.arange(24).reshape(6, 4) % 4 < 3
    result = kfac_cli.factors(INPUTS, GRADS, mask=mask, normalize="examples", grad_scale=2)
    a, g = INPUTS[mask], 2 * GRADS[mask]
    assert_allclose(result.arrays["A"], a.T @ a / 18)
    assert_allclose(result.arrays["G"], g.T @ g / 6)
    assert result.to_dict()["parameters"]["mask"] == "<mask>"
    assert "nothing was written" not in str(result)
    assert kfac_cli.check(result, damping=1e-3)
    assert kfac_cli.condition(result).rows[0]["source"] == "<factors>"
    assert kfac_cli.compare(pickle.loads(pickle.dumps(result)), result.arrays)
    assert not list(tmp_path.iterdir())


def test_a_list_of_arrays_is_batches():
    whole = kfac_cli.factors(INPUTS, GRADS)
    parts = kfac_cli.factors([INPUTS[:2], INPUTS[2:]], [GRADS[:2], GRADS[2:]])
    assert kfac_cli.compare(parts, whole, rtol=1e-12)
    with pytest.raises(kfac_cli.SourceError, match="2 arrays of inputs and 1 of grads"):
        kfac_cli.factors([INPUTS[:2], INPUTS[2:]], GRADS)


def test_paths_and_tensors_may_be_mixed(torch):
    acts = torch.tensor(np.load(WALKTHROUGH / "acts.npy"), requires_grad=True)
    geometry = {"kernel": (3, 3), "padding": 1, "bias": True}
    result = kfac_cli.factors(acts, WALKTHROUGH / "grads.npy", **geometry)
    a, g = kfac_cli.kronecker_factors(acts, np.load(WALKTHROUGH / "grads.npy"), **geometry)
    assert kfac_cli.compare(result, {"A": a, "G": g}, rtol=1e-6)


@pytest.mark.parametrize("output", [None, "python.h5:group"])
def test_a_result_is_what_the_command_writes(kfac, output):
    shell = kfac("factors --ekfac --json -o shell.h5", RECORDING)
    result = kfac_cli.factors(RECORDING, ekfac=True, output=output)
    assert result.to_dict()["rows"] == shell.rows
    assert result.arrays.keys() == load_h5("shell.h5").keys()
    with h5py.File("shell.h5") as file:
        for name, values in result.arrays.items():
            assert_array_equal(values, file[name])
            assert result.attributes[name] == dict(file[name].attrs)
    assert Path("python.h5").exists() == bool(output)


def test_the_command_line_holds_no_arrays():
    result = factors_command.factors(str(RECORDING), None, FactorsOptions(), COMMAND_LINE)
    assert result.rows
    assert not result.arrays


def test_a_result_brings_its_count_of_samples():
    few = kfac_cli.factors(INPUTS[0, :2], GRADS[0, :2])
    for source in (few, {"fc": few}, kfac_cli.regularize(few, max_eigenvalue=1e6)):
        assert "it saw 2 samples" in str(kfac_cli.check(source))
    assert "it saw" not in str(kfac_cli.check(few.arrays))


def test_a_result_without_arrays_is_no_source():
    checked = kfac_cli.check(np.eye(2))
    assert checked.arrays == {}
    with pytest.raises(kfac_cli.InvalidParameterError, match="result of check has no arrays"):
        kfac_cli.compare(checked, np.eye(2))


def test_fisher_is_the_commands(kfac):
    assert kfac_cli.fisher(RECORDING).rows == kfac("fisher --json", RECORDING).rows
    scaled = kfac_cli.fisher(INPUTS, GRADS, grad_scale=6)
    (expected,) = kfac_cli.fisher(INPUTS, 6 * GRADS).rows
    assert scaled.rows == [pytest.approx(expected)]
    assert scaled.parameters["grad_scale"] == 6
    assert kfac("fisher --grad-scale 0", RECORDING).refused("--grad-scale")


def test_regularize_gives_a_copy_of_its_source():
    source = {"fc": {"A": np.diag([0.0, 4.0]), "G": np.eye(3)}, "lr": np.array([0.1])}
    result = kfac_cli.regularize(source, min_eigenvalue=2, select="fc/A")
    assert_allclose(result.arrays["fc/A"], np.diag([2.0, 4.0]))
    assert_array_equal(result.arrays["fc/G"], np.eye(3))
    assert source["fc"]["A"][0, 0] == 0
    assert not np.shares_memory(result.arrays["lr"], source["lr"])
    assert {row["source"] for row in result.skipped} == {"<dict>"}

    lone = kfac_cli.regularize(np.diag([0.0, 4.0]), damping=1)
    assert kfac_cli.compare(lone, np.diag([1.0, 5.0]))
    assert kfac_cli.condition(lone).rows[0]["condition"] == pytest.approx(5)


def test_regularize_in_place_gives_the_unchanged_arrays_too(kfac):
    kfac_cli.factors(INPUTS, GRADS, output="f.h5")
    result = kfac_cli.regularize("f.h5", damping=1, select="A", output="f.h5", force=True)
    assert list(result.arrays) == ["A", "G"]
    assert kfac_cli.compare(result, "f.h5", rtol=0)


def test_no_module_shadows_a_function():
    package = ROOT / "kfac_cli"
    assert not {path.stem for path in package.iterdir()} & set(kfac_cli.__all__)


def cells(result):
    """Return the text of each cell of each table that a notebook shows."""
    page = ElementTree.fromstring(result._repr_html_())
    return [
        [[cell.text for cell in row] for row in table.iter("tr")] for table in page.iter("table")
    ]


def test_a_notebook_shows_tables_with_names_as_text():
    name = "<img src=x> & co"
    result = kfac_cli.check({name: {"A": np.eye(2), "G": np.zeros((2, 2))}})
    findings, rows = cells(result)
    assert findings[1][:3] == ["error", "zero", f"{name}/G"]
    assert [row[0] for row in rows] == ["name", f"{name}/A", f"{name}/G"]
    assert "<img" not in result._repr_html_()
    assert "--damping" not in result._repr_html_()


def test_a_notebook_says_what_it_leaves_out():
    result = kfac_cli.inspect({f"m{index}": np.eye(2) for index in range(MOST_ROWS + 5)})
    (rows,) = cells(result)
    assert len(rows) == 1 + MOST_ROWS
    assert "5 more rows: see result.rows." in result._repr_html_()
