import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kfac_cli.sources.opening import Sources
from tests.support import Call, Storage, bfloat16_bits, peak_mebibytes, save_checkpoint, tensor

M = np.arange(24, dtype=np.float32).reshape(4, 6)


def read(path):
    return {entry.name: entry.array.read() for entry in Sources().one(path).arrays}


def test_tensors_views_and_objects(kfac):
    shared = Storage(M, device="cuda:3")
    tree = {
        "views": [tensor(shared, (6, 4), (1, 6)), tensor(shared, (2, 2), (12, 3), offset=1)],
        "expanded": tensor(shared, (2, 6), (0, 1)),
        "parameter": Call("torch._utils._rebuild_parameter", tensor(M), True, {}),
        "object": Call("nowhere.Config", "enum", state={"inner": {7: tensor(2.0)}}),
        "half": tensor(Storage(bfloat16_bits(M), "BFloat16Storage")),
        "numpy": np.asfortranarray(M),
        "epoch": np.float64(3),
    }
    tree["cycle"] = tree
    save_checkpoint("c.pt", tree)
    expected = {"views/0": M.T, "views/1": M[::2, 1::3], "expanded": M[[0, 0]], "object/inner/7": 2}
    expected |= dict.fromkeys(["parameter", "half", "numpy"], M)
    found = read("c.pt")
    assert set(found) == set(expected)
    for name, values in expected.items():
        assert_array_equal(found[name], values)


def test_a_bare_big_endian_tensor(kfac):
    save_checkpoint("acts.pt", tensor(Storage(M.astype(">f4"))), order="big")
    assert_array_equal(read("acts.pt")["acts"], M)


@pytest.mark.parametrize(
    "call",
    [
        Call("os.mkdir", "called"),
        Call("builtins.exec", "open('called', 'w')"),
        Call("torch._utils._rebuild_from_type_v2", Call("os.mkdir", "called"), None, (), {}),
    ],
)
def test_no_function_in_the_pickle_is_called(kfac, call):
    save_checkpoint("c.pt", {"hook": call, "m": tensor(np.eye(2))})
    assert kfac("condition c.pt --field name").out == "m\n"
    assert not Path("called").exists()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (tensor(Storage(M), (5, 5)), "truncated"),
        (tensor(Storage(M), (2, 2), (-1, 1)), "damaged"),
        (tensor(Storage(M, "ComplexFloatStorage"), (2, 2)), "complex"),
        (Call("torch._utils._rebuild_sparse_tensor"), "to_dense"),
        (np.ma.array(np.eye(2)), "masked"),
    ],
)
def test_an_unreadable_tensor_does_not_hide_the_rest(kfac, bad, cause):
    save_checkpoint("c.pt", {"bad": bad, "m": tensor(np.eye(2))})
    result = kfac("condition c.pt --field name")
    assert result.refused("c.pt:bad", cause)
    assert result.out == "m\n"


def test_one_factor_of_a_gigabyte_takes_little_memory(kfac):
    size, eye = 2**30, np.eye(64, dtype="f4").tobytes()
    save_checkpoint("small.pt", {"m": tensor(Storage(M), (64, 64), offset=size // 4)})
    with zipfile.ZipFile("big.pt", "w") as archive, zipfile.ZipFile("small.pt") as small:
        archive.writestr("archive/data.pkl", small.read("archive/data.pkl"))
        with archive.open("archive/data/0", "w", force_zip64=True) as storage:
            for part in [bytes(2**24)] * 64 + [eye]:
                storage.write(part)
    assert peak_mebibytes("condition", "big.pt:m", "--max-condition=1") < 200
    Path("big.pt").unlink()

    weights = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    factor = {"dtype": "F32", "shape": [64, 64], "data_offsets": [size, size + len(eye)]}
    header = json.dumps({"w": weights, "m": factor}).encode()
    with open("big.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size, 1)
        file.write(eye)
    assert peak_mebibytes("condition", "big.safetensors:m", "--max-condition=1") < 200
