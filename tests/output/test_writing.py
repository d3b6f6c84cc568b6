import errno
import io
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kfac_cli.model.arrays import InMemory
from kfac_cli.output import hdf5 as hdf5_write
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


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_whichever_hdf5_write_fails_its_own_error_comes_out(tmp_path, failure):
    class Disk(io.FileIO):
        writes = 0

        def write(self, data):
            self.writes += 1
            if self.writes == self.failing:
                raise failure
            return super().write(data)

    def count_writes(failing):
        disk = Disk(tmp_path / "out.h5", "w+")
        disk.failing = failing
        with io.BufferedRandom(disk) as stream:
            hdf5_write.write(stream, [(f"l/{n}", InMemory(np.eye(n))) for n in (3, 60, 300)], {})
        return disk.writes

    writes = count_writes(failing=None)
    assert writes > 3
    for failing in range(1, writes + 1):
        with pytest.raises(type(failure)):
            count_writes(failing)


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


@pytest.mark.parametrize(
    ("source", "target"),
    [("f.h5:stack/1", "f.h5"), ("f.h5:fc/A", "f.h5:fc"), ("d", "d/f.npz"), ("clash.npz", "new.h5")],
)
def test_force_does_not_lose_what_the_result_lacks(kfac, source, target):
    eye = np.eye(2)
    save_h5("f.h5", {"stack": [eye, eye], "fc/A": eye, "fc/G": eye})
    os.mkdir("d")
    np.savez("d/f.npz", A=eye, G=eye)
    np.savez("clash.npz", **{"fc": eye, "fc/bias": eye[0]})
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert kfac("regularize --damping 1 --force", source, "-o", target).refused()
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_adding_keeps_the_files_own_attributes(kfac):
    for name in ("one", "two"):
        with h5py.File(f"{name}.h5", "w") as file:
            file[name], file.attrs["run"] = np.eye(2), name
    kfac("regularize one.h5 --damping 1 -o two.h5")
    with h5py.File("two.h5") as file:
        assert (set(file), file.attrs["run"]) == ({"one", "two"}, "two")


def test_in_place_leaves_links_alone(kfac):
    save_h5("other.h5", {"g/m": np.eye(2)})
    links = {"far": h5py.ExternalLink("other.h5", "g"), "gone": h5py.SoftLink("/none")}
    save_h5("f.h5", links | {"B": np.eye(2)})
    assert "wrote f.h5 (B)." in kfac("regularize f.h5 --select B --damping 1 -o f.h5 --force").err
    with h5py.File("f.h5") as file:
        assert (file["B"][0, 0], file.get("far", getlink=True).filename) == (2, "other.h5")


def test_an_unreadable_array_is_left_out_only_on_request(kfac):
    np.savez("f.npz", A=np.eye(2), config=np.zeros(3, "V1"))
    line = "regularize f.npz --damping 1 --force"
    assert kfac(line, "-o", "out.h5").refused("config", "--exclude")
    assert kfac(line, "--exclude", "config", "-o", "f.npz").refused("would lose config")
    assert "config: left out" in kfac(line, "--exclude", "config", "-o", "out.h5").err
    assert set(load_h5("out.h5")) == {"A"}


@pytest.mark.parametrize("ending", ["f.close()", "input()"])
@pytest.mark.parametrize("locking", [True, False])
def test_a_trainer_that_appends_meanwhile_keeps_its_data(kfac, monkeypatch, ending, locking):
    save(m=np.eye(2))
    save_h5("f.h5", {"old": [1]})
    script = f"import h5py; f = h5py.File('f.h5', 'a', locking={locking}); f['new'] = [2];"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    trainers = []

    def train(_):
        code = script + ("f.flush(); print(flush=True); input()" if "input" in ending else ending)
        trainers.append(subprocess.Popen([sys.executable, "-c", code], **pipes))
        trainers[0].stdout.readline()

    monkeypatch.setattr(os, "fsync", train)
    assert kfac("regularize m.npy --damping 1 -o f.h5").refused("another program")
    trainers[0].communicate(b"\n")
    assert (set(load_h5("f.h5")), sorted(os.listdir())) == ({"old", "new"}, ["f.h5", "m.npy"])


@pytest.mark.parametrize("source", ["s.npy:s/0", "s.npz:s/1"])
def test_a_member_does_not_replace_its_stack(kfac, source):
    save(s=np.stack([np.eye(2)] * 2))
    np.savez("s.npz", s=np.load("s.npy"))
    path = source.partition(":")[0]
    for command in ("regularize --damping 1", "matrix symmetrize", "spectrum"):
        assert kfac(f"{command} {source} --force -o {path}").refused("stack")
    assert kfac("inspect --field shape", path).out == "[2, 2, 2]\n"


@pytest.mark.parametrize("target", TARGETS)
def test_a_read_only_file_is_left_alone(kfac, target):
    save(m=np.eye(2))
    kfac("regularize m.npy --damping 1 -o", target)
    os.chmod(target, 0o444)
    assert kfac("regularize m.npy --damping 2 --force -o", target).refused("read-only")
    assert kfac("inspect --field max", target).out == "2.0\n"


@pytest.mark.parametrize(
    ("name", "target"),
    [("__metadata__", "o.safetensors"), ("a\0b", "o.npz"), ("a\0b", "o.h5"), ("./m", "o.h5")],
)
def test_a_name_that_a_format_cannot_hold_is_refused(kfac, name, target):
    Path("f.pkl").write_bytes(pickle.dumps({name: np.eye(2), "m": np.eye(2)}))
    assert kfac("regularize f.pkl --damping 1 -o", target).refused("cannot hold")
    assert os.listdir() == ["f.pkl"]
