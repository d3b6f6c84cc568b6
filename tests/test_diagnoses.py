"""The commands as Python functions."""

import dataclasses
import inspect
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import psutil
import pytest
import typer
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import kfac_cli as k
from kfac_cli.cli.app import build
from kfac_cli.runtime import workers
from tests.support import DATA, ROOT, gram, noise, save_h5

EXPECTED = json.loads((DATA / "expected.json").read_text())
SICK = ROOT / "sample_data" / "sick.h5"
LAYER = {"fc": {"A": np.diag([1.0, 4]), "G": np.diag([1.0, 3])}}


PRINTING = {"format", "json", "field", "show_skipped"}


def sourceless(result):
    return [row | {"source": None} for row in result.rows]


@pytest.mark.parametrize("name", ["check", "condition", "spectrum", "inspect"])
@pytest.mark.parametrize("source", EXPECTED)
def test_a_function_gives_its_commands_json(kfac, name, source):
    command, result = kfac(name, "--json", DATA / source), getattr(k, name)(DATA / source)
    assert (result.to_dict(), result.passed) == (command.json, command.code == 0)


def test_keywords_give_what_flags_do(kfac):
    result = k.check(SICK, damping=1, max_condition=10, select="fc*", ignore="zero", strict=True)
    line = "check --json --damping 1 --max-condition 10 --select fc* --ignore zero --strict"
    expected = kfac(line, SICK).json
    assert json.dumps(result.to_dict()) == json.dumps(expected)
    assert result.rows == expected["rows"]
    assert [{key: getattr(f, key) for key in expected["findings"][0]} for f in result.findings] == (
        expected["findings"]
    )


@pytest.mark.parametrize("name", ["check", "compare", "condition", "inspect", "spectrum"])
def test_every_option_is_a_documented_keyword(name):
    command = typer.main.get_command(build()).commands[name]
    flags = {
        max(p.opts, key=lambda flag: flag != "--tolerance" and len(flag)) for p in command.params
    }
    wanted = {f[2:].replace("-", "_") for f in flags if f[:2] == "--"} - PRINTING
    parameters = inspect.signature(getattr(k, name)).parameters.values()
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} == wanted
    page = (ROOT / "docs" / "python.md").read_text()
    (line,) = (line for line in page.splitlines() if line.startswith(f"| `{name}("))
    assert all(f"`{key}`" in line for key in wanted)


def test_a_keyword_beats_the_config_which_beats_the_dump(tmp_path):
    (config := tmp_path / "kfac.toml").write_text("[tool.kfac]\ndamping = 2\nselect = 'fc1'")
    dump = DATA / "kfac-pytorch/kfac_step400.pt"
    results = k.check(dump), k.check(dump, config=config), k.check(dump, config=config, damping=3)
    assert [result.to_dict()["parameters"]["damping"] for result in results] == [0.03, 2, 3]
    assert [len(result.rows) for result in results] == [8, 2, 2]


def test_sources_in_memory():
    class Preconditioner:
        def state_dict(self):
            return {"steps": 3, "damping": 1.0, "layers": LAYER}

    assert k.condition(np.diag([1, 4])).rows[0]["condition"] == 4
    assert k.condition([[1, 0], [0, 4]]).rows[0]["condition"] == 4
    assert [row["name"] for row in k.condition([np.eye(2), {"b": np.eye(2)}]).rows] == ["0", "1/b"]
    assert k.condition(LAYER, layers=True).rows[0]["condition"] == 12
    for source in (Preconditioner(), {"run": Preconditioner()}):
        found = k.check(source).to_dict()
        assert [row["name"] for row in found["rows"]] == ["fc/A", "fc/G"]
        assert (found["parameters"]["damping"], found["layouts"][0]["layout"]) == (
            1,
            "kfac-pytorch",
        )
    assert len({row["source"] for row in k.check(LAYER, LAYER).rows}) == 2
    assert len(k.check([SICK, ROOT / "sample_data" / "factors.h5"]).rows) == 12


def test_kronfluences_dicts_are_read_as_its_folder_is():
    folder = DATA / "kronfluence/factors_onebatch"
    loaded = {file.stem: load_file(file) for file in folder.iterdir()}
    assert sourceless(k.condition(loaded)) == sourceless(k.condition(folder))


def test_bfloat16_keeps_its_noise_floor():
    narrow = gram(40, 10).astype(ml_dtypes.bfloat16)
    assert {f.rule for f in k.check(narrow).findings} == {"singular", "low-precision"}
    assert not k.check(narrow.astype(np.float32)).passed
    assert k.check(narrow.astype(np.float32), precision=ml_dtypes.bfloat16).passed
    assert k.trace(narrow) == pytest.approx(narrow.astype(float).trace())


def test_a_result_is_frozen_and_prints_as_a_table():
    result = k.check(SICK)
    assert "error non-finite\n  conv1/A: 1 non-finite value" in str(result)
    assert "--" not in str(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.rows = []


@pytest.mark.parametrize(
    ("error", "word", "call"),
    [
        (k.SourceError, "no such file", lambda: k.check("missing.pt")),
        (k.SourceError, "no such file", lambda: k.check(SICK, "missing.pt")),
        (k.SourceError, "select='x'", lambda: k.condition(SICK, select="x")),
        (k.SourceError, "complex", lambda: k.check(np.eye(2) * 1j)),
        (k.InvalidParameterError, "NoneType", lambda: k.check(None)),
        (k.InvalidParameterError, "at least one", lambda: k.check()),
        (k.InvalidParameterError, "`max_condition`", lambda: k.check(SICK, max_condition=0)),
        (k.InvalidParameterError, "`damping`", lambda: k.check(SICK, damping="big")),
        (k.InvalidParameterError, "`ignore`", lambda: k.check(SICK, ignore="nothing")),
        (k.InvalidParameterError, "`damping_mode`", lambda: k.spectrum(SICK, damping_mode="x")),
        (k.InvalidParameterError, "`select`", lambda: k.inspect(SICK, select=3)),
        (k.InvalidParameterError, "damping=", lambda: k.precondition([[1]], [[0]], [[1]])),
        (k.InvalidParameterError, "min_val=2", lambda: k.clamp_eigenvalues([1], 2, 1)),
        (k.DimensionMismatchError, "`kernel_size`", lambda: k.conv_kfac_update([[1]], [[1]], 3)),
    ],
)
def test_trouble_is_typed_and_names_keywords(error, word, call):
    with pytest.raises(error, match=word) as caught:
        call()
    assert "--" not in str(caught.value)
    assert str(caught.value).isascii()


def test_one_unreadable_array_fails_the_result_and_spares_the_rest():
    result = k.check({"bad": np.eye(2) * 1j, "good": np.eye(2)})
    assert (result.passed, [row["name"] for row in result.rows]) == (False, ["good"])
    assert "<dict>:bad: it holds complex" in result.errors[0]
    assert result.errors[0] in str(result)


def test_load_names_and_scales_as_the_commands_do():
    for source, factors in EXPECTED.items():
        loaded = k.load(DATA / source)
        assert set(loaded) == set(factors)
        for name in (name for name in factors if not factors[name]["non_finite"]):
            assert_allclose(loaded[name].astype(float).trace(), factors[name]["trace"])
    loaded = k.load(LAYER | {"weight": noise(9, 9), "bias": noise(9)})
    assert list(loaded) == ["fc/A", "fc/G"]
    assert_array_equal(loaded["fc/A"], LAYER["fc"]["A"])
    assert not np.shares_memory(loaded["fc/A"], LAYER["fc"]["A"])
    with pytest.raises(k.SourceError, match="complex"):
        k.load(LAYER | {"bad": np.eye(2) * 1j})


def test_assertions():
    k.testing.assert_healthy(LAYER, damping=1e-3)
    k.testing.assert_close(k.load(SICK, select="fc2/*"), SICK, select="fc2/*")
    for source, word in ((SICK, "fc1/G"), ({"v": np.ones(3)}, "Nothing"), ({}, "Nothing")):
        with pytest.raises(AssertionError, match=word):
            k.testing.assert_healthy(source)
    with pytest.raises(AssertionError, match="actual = 2 "):
        k.testing.assert_close(2 * gram(3), gram(3), rtol=1e-4)


def test_nothing_is_printed_started_or_left_open(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(workers, "PROCESS_WORK", 0)
    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", pytest.fail)
    monkeypatch.setattr(os, "fork", pytest.fail)
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("m", data=gram(70), compression="gzip")
    np.savez_compressed(tmp_path / "f.npz", a=gram(70), b=gram(80))
    before = psutil.Process().num_fds(), dict(os.environ)
    result = k.check(tmp_path, jobs=2)
    with pytest.raises(k.SourceError) as held:
        k.check(tmp_path, "missing.pt")
    assert (result.passed, len(held.value.partial.rows)) == (True, 3)
    assert (psutil.Process().num_fds(), dict(os.environ)) == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 2)}])
def test_a_rewritten_file_is_read_anew_by_each_of_two_threads(tmp_path, options):
    def conditions(path):
        for largest in range(2, 12):
            with h5py.File(path, "w") as file:
                file.create_dataset("m", data=np.diag([1.0, largest]), **options)
            assert k.check(path).passed
            yield k.condition(path).rows[0]["condition"]

    with ThreadPoolExecutor(2) as pool:
        found = pool.map(list, [conditions(tmp_path / name) for name in ("a.h5", "b.h5")])
    assert list(found) == [list(range(2, 12))] * 2


def test_a_file_that_the_caller_holds_open(tmp_path):
    save_h5(path := tmp_path / "f.h5", {"m": np.diag([1, 2])})
    for mode in ("r", "a"):
        with h5py.File(path, mode) as file:
            assert k.condition(path).rows[0]["condition"] == 2
            assert k.condition(file).rows[0]["condition"] == file["m"][1, 1]


def test_arrays_in_memory_go_to_a_cluster(cluster):
    source = {"m": gram(9).astype(ml_dtypes.bfloat16)}
    assert k.condition(source, scheduler=cluster.scheduler_address).rows == k.condition(source).rows


def test_no_framework_is_imported():
    script = "import sys, kfac_cli as k; k.testing.assert_healthy([[1.0]]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "jax", "typer"} & set(loaded)


def test_spectrum_writes_where_a_path_says(tmp_path):
    k.spectrum(LAYER, output=tmp_path / "w.npz", plot=tmp_path / "w.svg")
    assert_array_equal(np.load(tmp_path / "w.npz")["fc/A"], [1, 4])
    assert "fc/G" in Path(tmp_path / "w.svg").read_text()


def test_a_result_is_true_only_if_it_passed():
    matrix = gram(4)
    assert k.compare(matrix, matrix)
    assert not k.compare(matrix, 2 * matrix)
    assert k.check(matrix)
    assert not k.check(-matrix)
    assert not k.condition(matrix, max_condition=1.01)
