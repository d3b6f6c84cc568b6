"""Checkpoints as large runs save them."""

import enum
import json
import pickle
import shutil
import sys
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfac_cli as k
from kfac_cli.sources.formats.binary.elements import FLOAT8, encode
from tests.support import (
    DATA,
    Call,
    gram,
    noise,
    save_checkpoint,
    save_msgpack,
    save_orbax,
    tensor,
)

SAVED = DATA / "checkpoints"
EXPECTED = json.loads((SAVED / "expected.json").read_text())


def copied(source):
    return Path(shutil.copytree(SAVED / source, "d"))


@pytest.mark.parametrize("source", EXPECTED)
def test_real_checkpoints(kfac, source):
    expected = EXPECTED[source]
    factors = [m.astype(float) for m in k.load(SAVED / source).values()]
    assert len(factors) == expected["factor_count"]
    traces = sorted(m.trace() for m in factors if np.isfinite(m).all())
    assert traces == pytest.approx(expected["traces"])
    assert kfac("check", SAVED / source).code == (not expected["healthy"])


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("dcp/two_ranks_nan", "optim/state/0/block_0/shampoo/factor_matrices/0"),
        ("dcp/row_sharded", "kfac.fc1.A"),
        ("torch/two_saves_nan.pt", "1/fc1/A"),
        ("torch/shampoo_dotted_keys.pt", "state.fc1.weight.block_0.shampoo.factor_matrices.1"),
        ("torch/int64_keys.pt", "11/G"),
        ("torch/enum_keys.pt", "fc3/G"),
        ("safetensors/sharded", "fc2/A"),
        ("safetensors/sharded/model.safetensors.index.json", "fc2/A"),
    ],
)
def test_names(kfac, source, name):
    assert kfac("condition --field name", f"{SAVED / source}:{name}").out == f"{name}\n"


def test_sharded_arrays_go_by_the_index_s_keys_alone(kfac):
    folder = SAVED / "safetensors/sharded"
    assert len(kfac("condition --layers --json", folder).rows) == 3
    assert kfac("inspect", f"{folder}:model-00001-of-00003").refused("no array or group")


@pytest.mark.parametrize(
    ("source", "file", "word"),
    [
        ("dcp/row_sharded", "__1_0.distcp", "__1_0.distcp"),
        ("dcp/two_ranks_nan", "__0_0.distcp", "__0_0.distcp"),
        ("dcp/row_sharded", ".metadata", "d: "),
        ("safetensors/sharded", "model-00002-of-00003.safetensors", "00002"),
        ("jax/kfac_orbax", "manifest.ocdbt", "d:"),
    ],
)
@pytest.mark.parametrize("cut", [None, 0, 100])
def test_a_missing_or_cut_shard_is_trouble(kfac, source, file, word, cut):
    path = copied(source) / file
    path.unlink() if cut is None else path.write_bytes(path.read_bytes()[:cut])
    for command in ("check", "condition", "inspect"):
        assert kfac(command, "d").refused(word)


def test_checkpoints_inside_a_folder_keep_their_neighbours(kfac):
    shutil.copytree(SAVED / "dcp/row_sharded", "run/step")
    np.save("run/step/extra.npy", np.eye(2))
    names = list(kfac("condition run --json").named)
    assert (len(names), names[0], names[1]) == (7, "step/extra", "step/kfac.fc1.A")


@pytest.mark.parametrize("write", [np.savez, lambda f, **x: pickle.dump(x, f)])
def test_several_saves_on_one_file(kfac, write):
    with open("f", "wb") as file:
        for scale in (2, 3, 4):
            write(file, m=np.diag([1, scale]))
    rows = kfac("condition f --json").named
    assert {name: row["condition"] for name, row in rows.items()} == {"0/m": 2, "1/m": 3, "2/m": 4}
    Path("f").write_bytes(Path("f").read_bytes()[:-30])
    assert kfac("check f").refused("truncated")


class Side(enum.Enum):
    A, G = "A", "G"


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_every_protocol(kfac, protocol):
    m, ragged = gram(3), np.empty(2, object)
    ragged[:] = np.eye(2), np.eye(3)
    saved = {np.int32(7): {Side.A: np.asfortranarray(m), Side.G: m.astype(ml_dtypes.bfloat16)}}
    Path("f.pkl").write_bytes(pickle.dumps(saved | {np.str_("r"): ragged}, protocol))
    loaded = k.load("f.pkl")
    assert list(loaded) == ["7/A", "7/G", "r/0", "r/1"]
    assert_array_equal(loaded["7/A"], m)
    assert_array_equal(loaded["7/G"], saved[7][Side.G].astype(np.float32))


def test_a_bare_pickle_runs_no_code(kfac):
    Path("f.pkl").write_bytes(b"cos\nmkdir\np0\n(S'called'\ntR.")
    assert kfac("check f.pkl").refused("no arrays")
    assert not Path("called").exists()


def test_text_that_starts_as_a_pickle_is_passed_over(kfac):
    copied("safetensors/sharded").joinpath("vocab.txt").write_text("cat\ndog\npig\n")
    result = kfac("check d --json")
    assert (result.code, [x["source"] for x in result.json["skipped"]]) == (0, ["d/vocab.txt"])


@pytest.mark.parametrize("zarr3", [False, True])
def test_orbax_in_chunks(kfac, zarr3):
    arrays = {"fc/A": gram(5), "fc/G": gram(3).astype(ml_dtypes.bfloat16), "step": np.array(3)}
    save_orbax("d", arrays, zarr3)
    k.testing.assert_close("d", arrays, atol=0)
    next(path for path in Path("d/fc.A").rglob("*1") if path.is_file()).unlink()
    assert kfac("check d").refused("fc/A")


def test_flax_chunks_a_large_array(kfac):
    flat = noise(6)
    chunks = {"shape": {"0": 2, "1": 3}, "chunks": {"0": flat[:4], "1": flat[4:]}}
    save_msgpack("f.msgpack", {"w": {"__msgpack_chunked_array__": True} | chunks})
    k.testing.assert_close("f.msgpack", {"w": flat.reshape(2, 3)}, atol=0)


@pytest.mark.parametrize(
    ("module", "source"), [("msgpack", "jax/shampoo.msgpack"), ("tensorstore", "jax/kfac_orbax")]
)
def test_without_the_extra_the_error_names_it(kfac, monkeypatch, module, source):
    monkeypatch.setitem(sys.modules, module, None)
    assert kfac("inspect", SAVED / source).refused("extra jax")


@pytest.mark.parametrize("name", FLOAT8)
def test_float8_is_read_and_copied(kfac, name):
    values = np.float32([0.5, 1, 4])
    Path("f.pkl").write_bytes(pickle.dumps({"v": values.astype(name), "m": np.eye(2)}))
    for target in ("o.safetensors", "o.npz", "o.h5"):
        assert kfac("regularize f.pkl --damping 1 -o", target).code == 0
        k.testing.assert_close(f"{target}:v", values, atol=0)
    assert kfac("inspect o.safetensors:v --field dtype").out == f"{name}\n"
    np.savez("f.npz", v=values.astype(name), m=np.eye(2))
    assert kfac("check f.npz").refused("8-bit")


def test_bfloat16_rounds_to_nearest_even():
    halfway = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20])
    assert np.frombuffer(encode(halfway, "bfloat16"), "<u2").tolist() == [0x3F80, 0x3F82, 0x3F81]


@pytest.mark.parametrize("chunks", [None, (1,)])
def test_an_hdf5_array_type_adds_its_axes(kfac, chunks):
    stack = np.stack([gram(3), gram(3, seed=1)])
    with h5py.File("f.h5", "w") as file:
        file.create_dataset("s", (2,), np.dtype(("f8", (3, 3))), chunks=chunks)[:] = stack
    k.testing.assert_close("f.h5", stack, atol=0)
    k.testing.assert_close("f.h5:s/1", stack[1], atol=0)


@pytest.mark.parametrize("chunked", [False, True])
def test_hdf5s_own_bfloat16_keeps_its_noise_floor(kfac, chunked):
    values, kind = gram(40, 10).astype(ml_dtypes.bfloat16), h5py.h5t.IEEE_F32LE.copy()
    kind.set_fields(15, 7, 8, 0, 7)
    kind.set_precision(16)
    kind.set_size(2)
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if chunked:
        options.set_chunk((7, 9))
    with h5py.File("f.h5", "w") as file:
        stored = h5py.h5d.create(file.id, b"m", kind, h5py.h5s.create_simple((40, 40)), options)
        stored.write(h5py.h5s.ALL, h5py.h5s.ALL, values.view(np.uint16), kind)
    k.testing.assert_close("f.h5", values, atol=0)
    assert (kfac("check f.h5").code, kfac("inspect f.h5 --field dtype").out) == (0, "bfloat16\n")


@pytest.mark.parametrize(("rows", "placement"), [(1, "Shard"), (2, "Partial")])
def test_a_part_of_a_dtensor_is_trouble(kfac, rows, placement):
    spec = Call("torch.DTensorSpec", state={"placements": [Call(f"torch.{placement}")]})
    state = {"_local_tensor": tensor(np.eye(2)[:rows]), "_spec": spec}
    kind, rebuild = (
        Call(f"torch.{name}").function for name in ("DTensor", "_rebuild_wrapper_subclass")
    )
    part = Call("torch._tensor._rebuild_from_type_v2", rebuild, kind, (kind, 0, (2, 2)), state)
    save_checkpoint("c.pt", {"w": part, "steps": 1, "layers": {"fc": {"A": tensor(np.eye(2))}}})
    assert kfac("check c.pt").refused("full_tensor")


def test_what_pytorch_itself_saves(kfac, torch):
    base = torch.tensor(noise(4, 6), dtype=torch.float32)
    saved = {
        "view": base.T[1:, ::2],
        "half": base.bfloat16(),
        "parameter": torch.nn.Parameter(base),
    }
    Path("bare").write_bytes(pickle.dumps(saved))
    torch.save(saved, "old", _use_new_zipfile_serialization=False)
    for zipped in (False, True):
        with open(f"twice_{zipped}", "wb") as file:
            for _ in range(2):
                torch.save(saved, file, _use_new_zipfile_serialization=zipped)
        k.testing.assert_close(f"twice_{zipped}", [saved, saved], atol=0)
    for path in ("bare", "old"):
        k.testing.assert_close(path, saved, atol=0)
    narrow = {name: base.abs().to(getattr(torch, name)) for name in FLOAT8}
    torch.save(narrow, "narrow")
    k.testing.assert_close("narrow", {name: x.float() for name, x in narrow.items()}, atol=0)
