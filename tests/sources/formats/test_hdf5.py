import subprocess
import sys
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest

from kfac_cli.sources.formats.hdf5 import guard
from tests.support import noise, save, save_h5, shell

M = noise(20, 30)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": ">f8"},
        {"chunks": (3, 7)},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf"},
        dict(hdf5plugin.LZ4()),
        dict(hdf5plugin.Blosc()),
        dict(hdf5plugin.Zstd()),
    ],
)
def test_storage_options_and_a_user_block(kfac, options):
    save(clean=M)
    with h5py.File("f.h5", "w", userblock_size=1024) as file:
        file.create_dataset("m", data=M, **options)
        file["note"], file["nothing"] = "text", h5py.Empty("f4")
    assert kfac("compare f.h5 clean.npy --field status").out == "equal\n"


def test_a_missing_filter_names_the_extra(kfac):
    with h5py.File("f.h5", "w") as file:
        file.create_dataset("m", data=np.eye(50), **hdf5plugin.Zstd())
    assert shell("condition", "f.h5").returncode == 0
    script = "import sys; sys.modules['hdf5plugin'] = None; import kfac_cli.__main__ as m; m.main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "condition", "f.h5"], capture_output=True
    )
    assert (result.returncode, b"hdf5-filters" in result.stderr) == (2, True)


def test_links(kfac):
    Path("d").mkdir()
    with h5py.File("d/other.h5", "w", userblock_size=512) as file:
        file["far"] = np.diag([1, 3])
    with h5py.File("d/f.h5", "w") as file:
        file["g/m"], file["g/up"] = np.diag([1, 2]), file["/"]
        file["soft"], file["out"] = h5py.SoftLink("/g/m"), h5py.ExternalLink("other.h5", "/far")
        file["gone"], file["self"] = h5py.SoftLink("/nowhere"), h5py.SoftLink("/self")
    result = kfac("condition d/f.h5 --json")
    assert {name: row["condition"] for name, row in result.named.items()} == {
        "g/m": 2,
        "out": 3,
        "soft": 2,
    }
    assert result.refused("gone", "self", "dangling")
    assert kfac("condition d/f.h5:g").code == 0
    assert kfac("condition d/f.h5:sofft").refused("Did you mean soft")


def test_a_virtual_dataset_needs_its_source(kfac):
    save_h5("part.h5", {"m": np.diag([1.0, 2])})
    layout = h5py.VirtualLayout((2, 2), "f8")
    layout[:] = h5py.VirtualSource("part.h5", "m", (2, 2))
    with h5py.File("f.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    assert kfac("condition f.h5 --field condition").out == "2.0\n"
    Path("part.h5").unlink()
    assert kfac("condition f.h5").refused("virtual", "part.h5")


def test_matlab_axes_are_reversed(kfac):
    save(clean=M)
    with h5py.File("f.mat", "w", userblock_size=512) as file:
        file["m"], file["s"] = M.T, np.uint16([[104], [105]])
        file["m"].attrs["MATLAB_class"] = np.bytes_("double")
        file["s"].attrs["MATLAB_class"] = np.bytes_("char")
    with open("f.mat", "r+b") as raw:
        raw.write(b"MATLAB 7.3")
    Path("m.h5").write_bytes(Path("f.mat").read_bytes())
    assert kfac("bn-stats clean.npy -o m.h5").refused("MATLAB")
    assert kfac("compare f.mat clean.npy --field status").out == "equal\n"


@pytest.mark.parametrize("setup", ["", "libver='latest'", "libver='latest'); f.swmr_mode = (True"])
def test_a_file_that_a_trainer_holds(kfac, setup):
    trainer = (
        f"import h5py; f = h5py.File('f.h5', 'w', {setup}); f['m'] = [[2.0]]; f.flush();"
        "print(flush=True); input()"
    )
    locking = {"HDF5_USE_FILE_LOCKING": "TRUE"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", trainer], env=locking, **pipes) as process:
        process.stdout.readline()
        assert shell("inspect", "f.h5", "--field", "trace").stdout == b"2.0\n"
        if "swmr" not in setup:
            assert kfac("regularize f.h5 --damping 1 -o f.h5:new").refused("open for writing")
        process.communicate(b"\n")


def test_a_damaged_string_heap_does_not_hang(kfac, monkeypatch):
    monkeypatch.setattr(guard, "SECONDS_PER_OBJECT", 1)
    with h5py.File("f.h5", "w") as file:
        file["m"], file.attrs["run"] = np.eye(2), "first"
    data = bytearray(Path("f.h5").read_bytes())
    heap = data.index(b"GCOL")
    data[heap + 16 : heap + 32] = bytes(16)  # an object of no size, which is never got past
    Path("f.h5").write_bytes(data)
    assert kfac("regularize f.h5 --damping 1 -o out.h5").refused("f.h5", "damaged")


def test_reading_takes_no_lock(kfac):
    save_h5("far.h5", {"m": M})
    save_h5("f.h5", {"link": h5py.ExternalLink("far.h5", "m")})
    script = (
        "import fcntl; from kfac_cli.sources.opening import Sources;"
        "Sources().one('f.h5').single().array.read();"
        "[fcntl.flock(open(p), fcntl.LOCK_EX | fcntl.LOCK_NB) for p in ('f.h5', 'far.h5')]"
    )
    assert subprocess.run([sys.executable, "-c", script], env={}).returncode == 0
