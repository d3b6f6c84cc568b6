import io
import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
from numpy.lib.format import open_memmap

from kfac_cli import limits
from kfac_cli.errors import SourceError
from kfac_cli.sources.opening import Sources
from tests.support import gram, save, save_checkpoint, save_h5, save_msgpack, tensor


def npy_bytes(values):
    stream = io.BytesIO()
    np.save(stream, values)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", ["empty"]),
        (npy_bytes(np.eye(4))[:200], ["truncated", "256", "200"]),
        (npy_bytes(np.eye(4)) + b"junk", ["4 bytes after"]),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", ["Git LFS"]),
        (npy_bytes(np.array([{}])), ["object array"]),
        (npy_bytes(np.array(["a"])), ["text"]),
        (npy_bytes(np.eye(2) * 1j), ["complex"]),
        (b"1,0\n0,1\n", ["text"]),
        *(
            (pickle.dumps({"a": 1}, protocol)[:-1], ["pickle", "truncated"])
            for protocol in range(6)
        ),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), ["pickle", "truncated"]),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f", ["header", "limit"]),
        ((2**40).to_bytes(8, "little") + b"{", ["header", "limit"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_the_cause_is_named(kfac, data, words):
    Path("f.npy").write_bytes(data)
    assert kfac("condition f.npy").refused("f.npy", *words)


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [("False", "Fals3"), ("(2, 2)", "(2, 2 "), ("'descr'", "[1,2,3]"), ("<f8", "<z8")],
)
def test_a_damaged_npy_header_is_quoted(kfac, sound, damaged):
    Path("f.npy").write_bytes(npy_bytes(np.eye(2)).replace(sound.encode(), damaged.encode()))
    result = kfac("condition f.npy")
    assert result.refused("f.npy: its .npy header is damaged", damaged)
    assert "object at" not in result.err


ARRAYS = {"fc/A": gram(3, dtype="f4"), "fc/G": gram(2)}


def write_chunked(path):
    with h5py.File(path, "w", libver="latest") as file:
        for name, values in ARRAYS.items():
            file.create_dataset(name, data=values, compression="gzip", track_times=False)


WRITERS = {
    "f.npy": lambda path: np.save(path, gram(3)),
    "f.npz": lambda path: np.savez(path, **ARRAYS),
    "packed.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "f.safetensors": lambda path: safetensors.numpy.save_file(ARRAYS, path),
    "f.pt": lambda path: save_checkpoint(
        path, {"steps": 1, "layers": {"fc": {"A": tensor(gram(3))}}}
    ),
    "f.h5": lambda path: save_h5(path, ARRAYS),
    "chunked.h5": write_chunked,
    "f.pkl": lambda path: Path(path).write_bytes(pickle.dumps(ARRAYS)),
    "f.msgpack": lambda path: save_msgpack(path, ARRAYS),
}


@pytest.mark.parametrize("name", WRITERS)
def test_cut_and_corrupt_files_give_a_result_or_a_message(kfac, name):
    WRITERS[name](name)
    whole, rng = Path(name).read_bytes(), np.random.default_rng(0)
    for length in rng.integers(12, len(whole), 15):
        Path(name).write_bytes(whole[:length])
        assert kfac("inspect", name).refused(name, "truncated")
    # Half of the damage goes to bytes in use, since much of an HDF5 file is padding.
    used = np.flatnonzero(np.frombuffer(whole, np.uint8))
    for trial in range(120):
        data = bytearray(whole)
        for place in rng.choice(used if trial % 2 else len(whole), rng.integers(1, 4)):
            data[place] = rng.integers(256)
        Path(name).write_bytes(data)
        result = kfac(("inspect", "condition", "check")[trial % 3], name)
        assert result.code in (0, 1) or result.refused(name)


def test_a_flipped_bit_in_an_npz_is_caught(kfac):
    np.savez("f.npz", m=np.ones((300, 300)))
    data = bytearray(Path("f.npz").read_bytes())
    data[500_000] ^= 1
    Path("f.npz").write_bytes(data)
    assert kfac("inspect f.npz").refused("CRC")


def test_a_file_replaced_while_it_is_read(kfac):
    save(m=np.eye(2))
    array = Sources().one("m.npy").single().array
    save(m=np.eye(3))
    with pytest.raises(SourceError, match="changed"):
        array.read()


@pytest.mark.parametrize("command", ["condition", "spectrum", "check"])
def test_a_factor_too_wide_is_refused_and_the_rest_reported(kfac, command):
    with h5py.File("f.h5", "w") as file:
        file.create_dataset("lm_head/G", (128_256, 128_256), "f4", chunks=True)
        file["fc/A"] = np.eye(2)
    result = kfac(command, "f.h5", "--field", "name")
    assert result.refused("lm_head/G", "GiB")
    assert result.out == "fc/A\n"
    assert kfac("inspect f.h5").refused("lm_head/G", "limit")


def test_a_wide_factor_is_refused_only_where_memory_is_short(monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 8 * 2**30)
    limits.require_matrix("A", (28_672, 28_672))
    monkeypatch.setattr(limits, "free_memory", lambda: 4 * 2**30)
    with pytest.raises(limits.LimitError, match=r"6\.7 GiB of memory, but only 4\.0 GiB"):
        limits.require_matrix("A", (28_672, 28_672))


def test_other_limits(kfac, monkeypatch):
    open_memmap("m.npy", "w+", "f4", (1000, 1000))
    assert kfac("matrix kron m.npy m.npy").refused("1000000x1000000", "limit")
    save_h5("deep.h5", {"g/" * 150 + "m": np.eye(2)})
    tree = tensor(1.0)
    for _ in range(150):
        tree = [tree]
    save_checkpoint("deep.pt", tree)
    assert kfac("inspect deep.h5").refused("nesting")
    assert kfac("inspect deep.pt").refused("nesting")

    monkeypatch.setattr(limits, "MAX_ARRAYS", 50)
    for _ in range(40):  # 2**40 paths to one tensor
        tree = [tree, tree] if _ else [tensor(1.0)]
    save_checkpoint("many.pt", tree)
    header = json.dumps({str(i): {} for i in range(51)}).encode()
    Path("many.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert kfac("inspect many.pt").refused("50 arrays")
    assert kfac("inspect many.safetensors").refused("50 arrays")
