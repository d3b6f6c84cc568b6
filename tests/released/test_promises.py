"""Scripts written against a release keep working, and the files that it wrote still open."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.support import ROOT, load_h5

HERE = Path(__file__).parent
# Sentences for people, which may be reworded.
PROSE = "message", "action", "cause", "reason"


def read_pins(paths):
    pins = (json.loads(line) for path in paths for line in path.read_text().splitlines())
    return {pin["line"]: pin for pin in pins}


# Where a release's answer was wrong, the right one takes its place. CHANGELOG.md explains each.
PINS = [*(read_pins(HERE.glob("[0-9]*.jsonl")) | read_pins([HERE / "corrected.jsonl"])).values()]


def assert_kept(now, then, noise=0.0):
    """Keys may be added. A number may move by `noise`, and as another BLAS would move it."""
    if isinstance(then, dict):
        noise = 1e-12 * abs(float(then.get("max_eigenvalue") or 0))
        for key, value in then.items():
            if key in PROSE:
                assert type(now[key]) is type(value)
            else:
                assert_kept(now[key], value, noise if key == "min_eigenvalue" else 0.0)
    elif isinstance(then, list):
        for new, old in zip(now, then, strict=True):
            assert_kept(new, old)
    elif isinstance(then, float):
        # The digits of a condition number run out as it nears 1 / eps.
        assert now == pytest.approx(then, rel=1e-4 + 1e-14 * abs(then), abs=noise + 1e-300)
    else:
        assert (now, type(now)) == (then, type(then))


@pytest.mark.parametrize("pin", PINS, ids=lambda pin: pin["line"].replace("tests/data/", ""))
def test_a_released_answer(kfac, monkeypatch, pin):
    if pin["line"] == "inspect sample_data":  # the folder has gained a run since
        shutil.copytree(ROOT / "sample_data", "sample_data", ignore=shutil.ignore_patterns("run"))
    else:
        monkeypatch.chdir(ROOT)
    result, then = kfac(pin["line"], "--json"), pin["json"]
    assert result.code == pin["code"]
    if then is None:
        assert not result.out
        return
    now = result.json
    # Derived arrays have gained rows, and the gravest finding comes first.
    if now["command"] in ("check", "inspect"):
        now["rows"] = [x for x in now["rows"] if x["name"] in {y["name"] for y in then["rows"]}]
        for answer in (now, then):
            answer["findings"].sort(key=lambda finding: (finding["rule"], finding["name"]))
    assert (len(now["errors"]), type(now["summary"])) == (len(then["errors"]), list)
    assert_kept(now, {key: then[key] for key in then.keys() - {"errors", "summary"}})


@pytest.mark.parametrize("path", sorted((HERE / "files").iterdir()), ids=lambda path: path.name)
def test_a_released_file_opens_whole(kfac, path):
    a, g = (np.load(ROOT / "sample_data" / f"{n}.npy").astype(float) for n in ("patches", "grads"))
    np.savez("expected.npz", A=a.T @ a / len(a), G=g.T @ g / len(g))
    result = kfac("compare --rtol 1e-7 --json", path, "expected.npz")
    assert (result.code, list(result.named)) == (0, ["A", "G"])
    assert kfac("regularize --damping 1 -o out.h5", path).code == 0
    assert set(load_h5("out.h5")) == {"A", "G"}
    if path.suffix == ".h5":
        with h5py.File("out.h5") as file:
            assert (file["A"].attrs["previous_command"], file["A"].attrs["samples"]) == (
                "factors",
                4096,
            )


def test_new_columns_follow_those_that_a_script_picks_by_place(kfac):
    table = kfac("history --layers --format csv", ROOT / "sample_data" / "run").out
    assert table.startswith("source,step,status,rules,layer,name,trace,weight_norm,change,")
