"""Files as other programs save them: each is read as what it is, or refused by name."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

import kfac_cli as k
from tests.support import DATA, gram, save_h5, save_msgpack, save_run, training

A, G = gram(4), gram(3, dtype="f4")
NAN = np.full((2, 2), np.nan)


def npy(array):
    np.save(data := io.BytesIO(), array)
    return data.getvalue()


def tarred(name, data):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def zipped(name, data):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return out.getvalue()


def by_joblib(saved, compress=0):
    joblib.dump(saved, out := io.BytesIO(), compress=compress)
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("A.npy.gz", gzip.compress(npy(NAN)), "gzip"),
        ("A.gz", gzip.compress(npy(NAN)), "gzip"),
        ("A.npy.xz", lzma.compress(npy(NAN)), "xz"),
        ("A.bz2", bz2.compress(pickle.dumps(NAN)), "bzip2"),
        ("A.pt.zst", b"\x28\xb5\x2f\xfd\0\0", "Zstandard"),
        ("A.pkl", by_joblib(NAN), "joblib"),
        ("A.dump", by_joblib({"notes": "x" * 2000, "A": NAN}), "joblib"),
        ("A.z", by_joblib(NAN, compress=3), "joblib"),
        ("A.joblib", by_joblib(NAN, compress=("xz", 3)), "joblib"),
        ("A.pkl", b"", "empty"),
        ("dump.tar", tarred("A.npy", npy(NAN)), "tar archive"),
        ("dump.tgz", gzip.compress(tarred("A.npy", npy(NAN))), "gzip"),
        ("dump.zip", zipped("A.pkl", pickle.dumps(NAN)), "zip archive"),
        ("A.csv", b"1.0,nan\nnan,1.0\n", "text"),
        ("A.nc", b"CDF\x01\0\0\0\0", "NetCDF"),
        ("A.mat", np.array([0, 1, 1, 0, 2], "<i4").tobytes() + b"A\0" + bytes(8), "level 4"),
        ("A.mtx", b"%%MatrixMarket matrix array real general\n1 1\nnan\n", "Matrix Market"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_file_of_arrays_that_cannot_be_read_is_trouble_in_a_folder(kfac, name, content, kind):
    os.mkdir("d")
    np.save("d/G.npy", G)
    Path("d", name).write_bytes(content)
    for source in ("d", f"d/{name}"):
        result = kfac("check", source)
        assert result.refused(name, kind)
        assert "damaged" not in result.err
    assert kfac("check d --exclude", f"{name.partition('.')[0]}*").code == 0


def test_a_packed_log_is_passed_over(kfac):
    os.mkdir("d")
    np.save("d/G.npy", G)
    Path("d/train.log.gz").write_bytes(gzip.compress(b"loss nan\n"))
    Path("d/loss.txt").write_text("1 0.9\n2 0.8\n3 nan\n")
    Path("d/code.tar.gz").write_bytes(gzip.compress(tarred("train.py", b"import torch\n")))
    result = kfac("check d --json")
    assert (result.code, len(result.json["skipped"])) == (0, 3)


def test_a_packed_checkpoint_is_trouble_in_a_run(kfac):
    save_run("run", training(stop=30))
    Path("run/step_40.pkl.gz").write_bytes(gzip.compress(Path("run/step_30.pkl").read_bytes()))
    assert kfac("history run").refused("step_40.pkl.gz", "gzip")


@pytest.mark.parametrize(
    "spelt",
    [
        NAN.tolist(),
        tuple(map(tuple, NAN.tolist())),
        [list(row) for row in NAN],
        np.array(NAN.tolist(), object),
    ],
    ids=["lists", "tuples", "lists of NumPy scalars", "object array"],
)
def test_a_matrix_that_is_written_out_in_a_pickle(kfac, spelt):
    Path("f.pkl").write_bytes(pickle.dumps({"A": spelt, "G": G}))
    Path("A.pkl").write_bytes(pickle.dumps(spelt))
    for source in ("f.pkl", "A.pkl"):
        assert set(kfac("check --json", source).findings) == {("non-finite", "A")}


def test_nested_lists_keep_their_values_and_settings_stay_settings(kfac):
    settings = {"kernels": [[3, 3], [3, 1]], "scheduler": {"betas": [(0.9, 0.99), (0.9, 0.5)]}}
    settings["config"] = {"ranges": [[-1.0, 64.0], [64.0, np.inf]]}
    saved = {"A": A.tolist(), "losses": [1.0, np.nan]} | settings
    Path("f.pkl").write_bytes(pickle.dumps(saved))
    save_msgpack("f.msgpack", saved)
    for source in ("f.pkl", "f.msgpack"):
        (factor,) = k.load(source).values()
        assert_array_equal(factor, A)
        result = k.check(source)
        assert (result.passed, [x["name"] for x in result.skipped]) == (True, ["losses"])


@pytest.mark.parametrize(
    ("saved", "rule"),
    [({"A": [[1, 2], [2, 1]]}, "indefinite"), ({"A_diagonal": [1.0, np.nan]}, "non-finite")],
)
def test_any_list_under_a_factor_s_name_is_an_array(kfac, saved, rule):
    Path("f.pkl").write_bytes(pickle.dumps({"fc": saved | {"G": G}, "crop": [(0.1, 1.0)] * 2}))
    assert [found for found, _ in kfac("check f.pkl --json").findings] == [rule]


def test_matlab_s_scalars_are_no_factors(kfac):
    scipy.io.savemat("f.mat", {"A": A, "G": G, "step": 0, "loglik": -3.2})
    assert "Passed: 0 errors, 0 warnings. Checked 2 factors" in kfac("check f.mat").out


def test_a_list_that_repeats_itself_past_the_limit_is_refused(kfac):
    vast = [1.0] * 10
    for _ in range(12):
        vast = [vast] * 10
    Path("f.pkl").write_bytes(pickle.dumps({"A": vast}))
    assert kfac("check f.pkl").refused("limit")


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dia", "bsr", "lil", "dok"])
def test_a_sparse_matrix_is_refused_by_name(kfac, form):
    matrix = scipy.sparse.csr_array(A).asformat(form)
    sources = []
    for protocol in (0, 4):
        Path(f"{protocol}.pkl").write_bytes(pickle.dumps({"A": matrix, "G": G}, protocol))
        sources.append(f"{protocol}.pkl")
    if form not in ("lil", "dok"):
        scipy.sparse.save_npz("A.npz", matrix)
        sources.append("A.npz")
    np.savez("in.npz", A=np.array([{"m": matrix}]), G=G)
    for source in (*sources, "in.npz"):
        for command in ("check", "condition"):
            assert kfac(command, source).refused("sparse matrix")


def test_a_sparse_matrix_in_hdf5_is_refused_by_name(kfac):
    matrix = scipy.sparse.csr_array(A)
    parts = {f"A/{key}": getattr(matrix, key) for key in ("data", "indices", "indptr")}
    save_h5("f.h5", parts | {"G": G})
    assert kfac("check f.h5").refused("f.h5:A", "sparse matrix")


@pytest.mark.parametrize(
    "save",
    [
        lambda: np.save("f.npy", {"fc": {"A": A, "G": G}, "lr": 0.1}),
        lambda: np.savez("f.npz", fc={"A": A, "G": G}, names=np.array(["fc", None])),
        lambda: np.savez_compressed("f.npz", fc={"A": A, "G": G}),
        lambda: scipy.io.savemat("f.mat", {"fc": {"A": A, "G": G}, "note": "text"}),
        lambda: scipy.io.savemat("f.mat", {"fc_A": A, "fc_G": G}, do_compression=True),
    ],
    ids=["np.save", "np.savez", "np.savez_compressed", "struct", "compressed .mat"],
)
def test_ordinary_files_give_the_clean_file_s_result(kfac, save):
    save()
    (source,) = os.listdir()
    np.savez("clean.npz", **{"fc/A": A, "fc/G": G})
    line = "condition --layers --field condition"
    assert kfac(line, source)[:2] == kfac(line, "clean.npz")[:2]
    for loaded, saved in zip(k.load(source).values(), (A, G), strict=True):
        assert_array_equal(loaded, saved, strict=True)


def test_a_library_s_state_in_an_object_array(kfac):
    state = training(stop=10)[10]["optimizer"]
    np.savez("f.npz", t=10, opt_state=state)
    assert [layout.layout for layout in k.check("f.npz").layouts] == ["Distributed Shampoo"]


def test_an_object_array_runs_no_code(kfac):
    class Call:
        def __reduce__(self):
            return os.mkdir, ("called",)

    np.save("f.npy", {"A": A, "x": Call()})
    assert kfac("check f.npy").code == 0
    assert not os.path.exists("called")


def test_a_saved_dict_is_not_replaced_by_its_arrays_alone(kfac):
    np.save("f.npy", {"A": A, "lr": 0.1})
    assert kfac("regularize f.npy --damping 1 -o f.npy --force").refused("would lose")


def test_matlab_s_cells_sparse_and_complex_matrices(kfac):
    cell = np.empty(2, object)
    cell[:] = A, np.arange(6.0).reshape(2, 3)
    scipy.io.savemat("f.mat", {"c": cell, "s": scipy.sparse.eye(2), "z": 1j * A})
    result = kfac("inspect f.mat --json")
    assert result.refused("f.mat:s", "sparse", "f.mat:z", "complex")
    assert {name: row["shape"] for name, row in result.named.items()} == {
        "c/0": [4, 4],
        "c/1": [2, 3],
    }


def test_a_type_code_that_would_crash_scipy(kfac):
    scipy.io.savemat("f.mat", {"A": A})
    data = bytearray(Path("f.mat").read_bytes())
    data[data.index(A.tobytes("F")) - 8] = 0
    Path("f.mat").write_bytes(data)
    assert kfac("check f.mat").refused("damaged")


def test_the_older_format_with_a_whole_module(torch, kfac):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    saved = {"model": model, "A": torch.from_numpy(A)}
    torch.save(saved, "old.pt", _use_new_zipfile_serialization=False)
    torch.save(saved, "new.pt")
    assert len(kfac("inspect old.pt --json").rows) == 3
    assert kfac("compare old.pt new.pt --atol 0").code == 0


@pytest.mark.parametrize(
    ("folder", "traces"),
    [("safetensors", [5.189, 4.915]), ("hf_two_ranks", [6.119, 2.808, 0.869])],
)
def test_a_distributed_checkpoint_in_safetensors(folder, traces):
    source = DATA / "checkpoints/dcp" / folder
    assert [m.trace() for m in k.load(source).values()] == pytest.approx(traces, abs=1e-3)
    assert k.check(source).passed


@pytest.mark.parametrize("rank", [1, 2])
def test_a_rank_s_shard_that_is_lost_or_given_alone(kfac, rank):
    shutil.copytree(DATA / "checkpoints/dcp/hf_two_ranks", "d")
    (shard,) = Path("d").glob(f"shard-0000{rank}*")
    assert kfac("check", shard).refused("Give its folder")
    shard.unlink()
    assert kfac("check d").refused("missing")


def test_a_distributed_checkpoint_in_safetensors_with_settings(torch, kfac):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    writer = checkpoint.FileSystemWriter("d", serialization_format=SerializationFormat.SAFETENSORS)
    saved = {"step": 7, "fc": {"A": torch.from_numpy(A), "G": torch.from_numpy(G)}}
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save(saved, storage_writer=writer)
    loaded = k.load("d")
    assert_array_equal(loaded["fc.A"], A)
    assert_array_equal(loaded["fc.G"], G)
