import os
import socket
from functools import partial

import numpy as np
import pytest

from kfac_cli import machine
from kfac_cli.errors import WorkerError
from kfac_cli.model import arrays
from kfac_cli.runtime import cluster as remote
from kfac_cli.runtime import workers
from kfac_cli.runtime.context import COMMAND_LINE
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.opening import Sources
from tests.support import DATA, gram, noise, save, save_h5


def test_threads_do_not_change_a_result(kfac, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 100)
    save(a=noise(3000, 6), g=noise(3000, 4, seed=1))
    for line in ("conv-stat a.npy g.npy", "factors a.npy g.npy", "bn-stats a.npy"):
        assert kfac(line, "--json", "-j1").rows == kfac(line, "--json", "-j3").rows


def test_processes_do_not_change_a_result(kfac, monkeypatch):
    save_h5("f.h5", {f"l{n}": gram(n) for n in (90, 70, 80)})
    alone = kfac("condition f.h5 --json --jobs 1").rows
    monkeypatch.setattr(workers, "PROCESS_WORK", 0)
    assert kfac("condition f.h5 --json --jobs 2").rows == alone
    assert Workers(2).each([Job(os.getpid, "", 1)] * 2) == [os.getpid()] * 2
    own = Workers(2, runtime=COMMAND_LINE)
    assert os.getpid() not in own.each([Job(os.getpid, "", 1)] * 2)
    with pytest.raises(WorkerError, match="jobs=1"):
        own.each([Job(partial(os._exit, 9), "", 1)] * 2)


def test_a_containers_allowance_is_respected(monkeypatch):
    files = {"cpu.max": [50_000, 100_000], "memory.max": [2**20], "memory.stat": [2**18]}
    monkeypatch.setattr(
        machine, "_numbers", lambda path, key="": files.get(os.path.basename(path), [])
    )
    assert (machine.cpu_allowance(), machine.free_memory()) == (1, 3 * 2**18)


def test_a_cluster_gives_the_local_rows(kfac, cluster, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 2000)
    save(a=noise(40, 3, 6, 6), g=noise(40, 2, 6, 6, seed=1))
    for line, *sources in [
        ("condition", DATA / "bergson/ekfac_2ranks", DATA / "distributed-shampoo/optimizer.pt"),
        ("spectrum --layers", DATA / "conv_geometries.h5"),
        ("check", DATA / "kronfluence/factors_fp16_overflow"),
        ("conv-stat a.npy g.npy --kernel 3 --padding 1",),
        ("factors a.npy g.npy --kernel 3 --padding 1",),
    ]:
        here = kfac(line, *sources, "--json")
        there = kfac(line, *sources, "--json", "--scheduler", cluster.scheduler_address)
        assert (there.code, there.rows, there.findings) == (here.code, here.rows, here.findings)


def test_a_run_outlives_a_lost_worker(kfac, cluster, tmp_path):
    save(m=np.diag([1.0, 4]))
    array = Sources().one("m.npy").single().array
    # The first worker to take this job dies. Sent as text, as a worker cannot import this file.
    code = (
        "(os.path.exists(mark) or (os.mkdir(mark), os._exit(1))) and float(array.read().sum())"
    ).replace("os.", "__import__('os').")
    fatal = Job(partial(eval, code, {"mark": str(tmp_path / "died"), "array": array}), "m")
    jobs = [Job(partial(abs, -i), "") for i in range(6)]
    assert Workers(None, cluster.scheduler_address).each([fatal, *jobs]) == [5.0, *range(6)]
    assert (tmp_path / "died").exists()


def test_a_worker_that_cannot_see_the_file(kfac, cluster, monkeypatch):
    run = remote.run

    def run_without_the_file(*arguments):
        os.unlink("m.npy")
        return run(*arguments)

    monkeypatch.setattr(remote, "run", run_without_the_file)
    for line in ("condition m.npy", "conv-stat m.npy m.npy"):
        save(m=np.eye(2))
        result = kfac(line, "--scheduler", cluster.scheduler_address)
        assert result.refused("cannot see", "m.npy", "shared file system")


def test_a_cluster_with_no_workers(kfac, cluster, monkeypatch):
    monkeypatch.setattr(remote, "IDLE_SECONDS", 0)
    cluster.scale(0)
    cluster.sync(cluster._correct_state)
    save(m=np.eye(2))
    assert kfac("check m.npy --scheduler", cluster.scheduler_address).refused("no workers")


def test_an_unreachable_scheduler(kfac, monkeypatch):
    monkeypatch.setattr(remote, "CONNECT_SECONDS", 0.3)
    save(m=np.eye(2))
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        assert kfac("condition m.npy --scheduler", address).refused("unreachable", address)


def test_a_limit_on_a_parent_cgroup_binds(tmp_path, monkeypatch):
    (tmp_path / "job/task").mkdir(parents=True)
    files = {"own": "0::/job/task", "job/task/memory.max": "max", "job/cpu.max": "50000 100000"}
    for name, text in (files | {"job/memory.max": "9000", "job/memory.stat": "anon 1000"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "own")
    assert (machine.cpu_allowance(), machine.free_memory()) == (1, 8000)
