import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import KFAC, load_h5, save, save_h5, shell

TARGETS = ["out.npy", "out.npz", "out.safetensors", "out.h5"]


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_is_replaced_without_force(kfac, target):
    save(m=np.eye(2))
    assert "nothing was written" in kfac("regularize m.npy --damping 1").err
    assert kfac("regularize m.npy --damping 1 -o", target).code == 0
    assert kfac("regularize m.npy --damping 2 -o", target).refused("--force")
    os.chmod(target, 0o640)
    assert kfac("regularize --damping 2 --force -o", target, target).code == 0
    assert kfac("inspect --field max", target).out == "4.0\n"
    assert os.stat(target).st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["m.npy", target]


@pytest.mark.parametrize("target", [*TARGETS[:3], "out.h5:new"])
@pytest.mark.parametrize("room", [100, 20_000, 700_000])
def test_a_full_disk_leaves_the_old_file_whole(kfac, target, room):
    save(small=np.eye(2), v=np.ones(300))
    path = target.partition(":")[0]
    kfac("matrix symmetrize small.npy -o", path)
    before, names = Path(path).read_bytes(), os.listdir()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    result = shell("matrix", "diag", "v.npy", "-o", target, "--force", preexec_fn=limit, text=True)
    assert result.returncode == 2
    assert result.stderr == f"error: cannot write {path}: File too large. Nothing was changed.\n"
    assert (Path(path).read_bytes(), os.listdir()) == (before, names)


@pytest.mark.parametrize("target", ["out.npy", "out.h5:new"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_leaves_the_old_file_whole(kfac, target, how):
    save(m=np.eye(2))
    path = target.partition(":")[0]
    kfac("matrix symmetrize m.npy -o", path)
    before = Path(path).read_bytes()
    script = (
        f"import os; os.fsync = lambda _: os.kill(os.getpid(), {int(how)});"
        "import kfac_cli.__main__ as m; m.main()"
    )
    line = ["regularize", "m.npy", "--damping=1", "--force", "-o", target]
    assert subprocess.run([sys.executable, "-c", script, *line]).returncode in (-9, 143)
    assert Path(path).read_bytes() == before
    assert how == signal.SIGKILL or len(os.listdir()) == 2
    assert shell(*line).returncode == 0


def test_eight_writers_take_turns(kfac):
    save(m=np.eye(200))
    writers = [
        subprocess.Popen([*KFAC, "regularize", "m.npy", f"--damping={i}", "-o", f"out.h5:r{i}"])
        for i in range(8)
    ]
    assert [writer.wait() for writer in writers] == [0] * 8
    assert {k: v[0, 0] for k, v in load_h5("out.h5").items()} == {f"r{i}": 1 + i for i in range(8)}
    assert sorted(os.listdir()) == ["m.npy", "out.h5"]


def test_hdf5_results_carry_their_parameters(kfac):
    save(a=np.ones((4, 9)), g=np.ones((4, 2)))
    save_h5("real.h5", {"kept": [1]})
    os.symlink("real.h5", "out.h5")
    kfac("conv-stat a.npy g.npy --kernel 3 --stride 2x1 -o out.h5")
    with h5py.File("real.h5") as file:
        assert set(file) == {"kept", "result"}
        assert file["result"].attrs["command"] == "conv-stat"
        assert_array_equal(file["result"].attrs["stride"], [2, 1])


def test_unsuitable_destinations(kfac):
    np.savez("f.npz", A=np.eye(2), G=np.eye(2))
    save_h5("f.h5", {"far": h5py.ExternalLink("other.h5", "/"), "m": np.eye(2)})
    line = "regularize f.npz --damping 1 --force -o"
    assert kfac(line, "out.npy").refused("one array")
    assert kfac(line, "out.txt").refused(".safetensors")
    assert kfac(line, "gone/out.h5").refused("does not exist")
    assert kfac(line, "f.h5:far").refused("other.h5")
    assert kfac("regularize f.npz --damping 1 -o f.h5:m").refused("f.h5:m", "--force")
    assert kfac("regularize f.npz:A --damping 1 --force -o f.npz").refused("would lose G")
