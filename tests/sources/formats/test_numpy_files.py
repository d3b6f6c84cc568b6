import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from kfac_cli.sources.formats.binary import strided
from kfac_cli.sources.opening import Sources
from tests.support import bfloat16_bits, noise, save

M = np.arange(12).reshape(3, 4)


@pytest.mark.parametrize("dtype", ["<f8", ">f8", ">f4", "f2", "g", "i1", ">i4", "u8", "?"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_types_and_orders(kfac, dtype, order):
    stored = np.array(M, dtype, order=order)
    save(a=stored, clean=stored.astype(float, order="C"))
    for name, write in (("a.npz", np.savez), ("packed.npz", np.savez_compressed)):
        write(name, stored)
    for name in ("a.npy", "a.npz", "packed.npz"):
        assert kfac("compare clean.npy --field status", name).out == "equal\n"


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("gap", "span"), [(0, 2**23), (2**14, 64), (2**14, 2**23)])
def test_any_box_reads_like_numpy(kfac, order, gap, span, monkeypatch):
    monkeypatch.setattr(strided, "GAP", gap)
    monkeypatch.setattr(strided, "MAX_SPAN", span)
    values = np.array(noise(5, 6, 7), order=order)
    save(a=values)
    array = Sources().one("a.npy").single().array
    for box in itertools.product([slice(None), slice(2, 3), slice(1, 4), slice(3, 3)], repeat=3):
        assert_array_equal(array.read(box), values[box])


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_header_versions(kfac, version):
    with open("a.npy", "wb") as file:
        np.lib.format.write_array(file, M, version)
    assert kfac("inspect a.npy --field max").out == "11.0\n"


def test_a_header_from_python_2(kfac):
    header = b"{'descr': '<f8', 'fortran_order': False, 'shape': (1L, 1L), }".ljust(69) + b"\n"
    Path("a.npy").write_bytes(b"\x93NUMPY\x01\x00F\x00" + header + np.float64(7).tobytes())
    assert kfac("inspect a.npy --field trace") == (0, "7.0\n", "")


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("A.NPY", "A"),
        ("bare", "bare"),
        ("my [1]: é.npy", "my [1]: é"),
        ("x.h5", "x"),
        ("fc.A", "fc.A"),
    ],
)
def test_any_file_name(kfac, file, name):
    save(a=np.eye(2))
    shutil.copy("a.npy", file)
    assert kfac("condition --field name", file).out == f"{name}\n"


def test_appended_arrays_are_all_listed(kfac):
    with open("log.npy", "wb") as file:
        for scale in (1, 2, 3):
            np.save(file, np.diag([1, scale]))
    rows = kfac("condition log.npy --json").named
    assert {name: row["condition"] for name, row in rows.items()} == {
        "log/0": 1,
        "log/1": 2,
        "log/2": 3,
    }
    assert kfac("bn-stats log.npy").refused("3 arrays", "log/2")


def test_bfloat16_is_read_and_copied(kfac):
    np.savez("in.npz", m=np.eye(2), v=bfloat16_bits([1.5, -256]).view("V2"), text=["a", "b"])
    kfac("regularize in.npz --damping 1 -o out.safetensors")
    kfac("regularize out.safetensors --damping 1 -o out.npz")
    row = kfac("inspect out.npz:v --json").row
    assert (row["dtype"], row["min"], row["max"]) == ("bfloat16", -256, 1.5)
    kfac("regularize in.npz --damping 1 -o in.npz --force")
    assert np.load("in.npz")["text"].tolist() == ["a", "b"]


def test_safetensors_agree_with_their_library(kfac):
    arrays = {
        "m": np.eye(2, dtype="f4"),
        "h": np.float16(M),
        "i": M,
        "b": M > 3,
        "s": np.array(2.0),
    }
    safetensors.numpy.save_file(arrays, "in.safetensors", {"format": "pt"})
    assert kfac("regularize in.safetensors --damping 1 -o out.safetensors").code == 0
    with safetensors.safe_open("out.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}
        for name, values in (arrays | {"m": 2 * arrays["m"]}).items():
            assert_array_equal(file.get_tensor(name), values, strict=True)


def test_a_folder_names_arrays_by_their_paths(kfac):
    Path("d/sub").mkdir(parents=True)
    save(**{"d/l10": np.eye(2), "d/l2": np.eye(2), "d/.hidden": np.eye(2)})
    np.savez("d/sub/run.npz", A=np.eye(2))
    Path("d/notes.txt").write_text("text")
    Path("d/sub/loop").symlink_to("..")
    result = kfac("condition d --field name")
    assert (result.code, result.out.split()) == (0, ["l2", "l10", "sub/run/A"])
    assert kfac("condition d:sub/run --field name").out == "sub/run/A\n"
    Path("d/l3.npy").touch()
    result = kfac("condition d --field name")
    assert result.refused("l3.npy", "empty")
    assert len(result.out.split()) == 3
    # What the broken file held is unknown, so a glob that could match it does not hide it.
    assert kfac("check d --select */A").refused("l3.npy")
    assert kfac("check d --select sub/*").code == 0
