"""Times each job as a whole process, in turns with its peers, and prints a Markdown table.

    python benchmarks/run.py DATA_FOLDER [JOB...] [--turns N] [--large | --scale] [--keep]

In a turn each command runs twice in a row, so that the second run gets memory that was just in
use, which is quicker than fresh memory. A time is the least of all those runs. Memory is the peak
of kfac's processes together. The error is ||x - reference|| / ||reference||, against float64.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import inputs
import numpy as np
import psutil
from threadpoolctl import threadpool_info

KFAC = str(Path(sys.executable).with_name("kfac"))
PEERS = str(Path(__file__).resolve().with_name("peers.py"))
# Between the 46th and the 47th smallest eigenvalue, so that 1% lie under it.
ONE_PERCENT = f"{(inputs.WIDTH - 45.5) ** -1.5:.8g}"
# A command that has taken so many seconds gets no further turn.
PATIENCE = 12
# Fresh memory explains little of a run this long, so it is not repeated.
LONG = 60
# A job that takes under so many seconds is easily disturbed, and gets more turns.
SHORT = 1
SHORT_TURNS = 3
LAYER = "--kernel 3 --padding 1 -o out.npz --force"


class Peer(NamedTuple):
    """What a job is timed against."""

    command: str  # a function of peers.py and its arguments, or `kfac`, `h5diff` or `import` ...
    target: float | None = None  # the least that its time over kfac's should be


class Job(NamedTuple):
    """One command line of kfac, and what it is held against."""

    kfac: str
    peers: tuple[Peer, ...] = ()
    reference: str = ""  # the peer's command that gives the float64 answer
    busy: bool = False  # other processes keep every core busy meanwhile

    @property
    def words(self) -> set[str]:
        """Return the words of all its command lines, among which are the names of its inputs."""
        lines = [self.kfac, *(peer.command for peer in self.peers)]
        return set(" ".join(lines).split())


JOBS = {
    "condition": Job(
        "condition definite.npy --field condition",
        (Peer("cond definite.npy", 12), Peer("eigvalsh definite.npy", 3.5)),
        "eigvalsh definite.npy",
    ),
    "condition-busy": Job(
        "condition definite.npy",
        (Peer("kfac condition definite.npy --jobs 1", 1 / 1.3),),
        busy=True,
    ),
    "conv-stat": Job(
        "conv-stat patches.npy grads.npy -o out.npy --force",
        (Peer("product patches.npy grads.npy", 1), Peer("product_mapped patches.npy grads.npy")),
        "product_float64 patches.npy grads.npy",
    ),
    "bn-stats": Job(
        "bn-stats patches.npy -o out.npy --force",
        (Peer("moments patches.npy", 1),),
        "moments patches.npy float64",
    ),
    "compare-equal": Job("compare same.h5 left.h5", (Peer("h5diff same.h5 left.h5", 1.4),)),
    "compare-close": Job(
        "compare nudged.h5 left.h5", (Peer("h5diff -p 1e-4 nudged.h5 left.h5", 1.4),)
    ),
    "factors": Job(
        f"factors acts.npy acts_grads.npy {LAYER}",
        (Peer("im2col acts.npy acts_grads.npy", 1.7), Peer("unfold acts.npy acts_grads.npy")),
        "im2col acts.npy acts_grads.npy float64",
    ),
    "inspect": Job("inspect checkpoint.pt", (Peer("columns checkpoint.pt", 1.5),)),
    "check": Job(
        "check checkpoint.pt --damping 1e-3",
        (
            Peer("cholesky_numpy checkpoint.pt 1e-3", 1 / 1.3),
            Peer("cholesky_loop checkpoint.pt 1e-3", 1 / 1.3),
        ),
    ),
    "check-narrow": Job(
        "check 50000.safetensors --damping 1e-3",
        (Peer("kfac check 5000.safetensors --damping 1e-3", 1 / 11),),
    ),
    "start-up": Job("condition small.npy", (Peer("import numpy", 1 / 2.2),)),
}
LARGE = {
    "conv-stat-4GB": Job(
        "conv-stat patches_x4.npy grads_x4.npy -o out.npy --force",
        (
            Peer("product patches_x4.npy grads_x4.npy", 1.3),
            Peer("product_mapped patches_x4.npy grads_x4.npy"),
        ),
        "product_float64 patches_x4.npy grads_x4.npy",
    ),
    "condition-damped": Job(
        "condition singular.npy --damping 1e-3 --field condition",
        (Peer("eigvalsh singular.npy 1e-3", 2),),
        "eigvalsh singular.npy 1e-3",
    ),
    "condition-singular": Job(
        "condition singular.npy --field condition",
        (Peer("eigvalsh singular.npy", 1.5),),
        "eigvalsh singular.npy",
    ),
    "regularize-within": Job(
        "regularize definite.npy --min-eigenvalue 1e-7 -o out.npy --force",
        (Peer("clamp definite.npy 1e-7", 6),),
        "clamp definite.npy 1e-7 float64",
    ),
    "regularize-1%": Job(
        f"regularize definite.npy --min-eigenvalue {ONE_PERCENT} -o out.npy --force",
        (Peer(f"clamp definite.npy {ONE_PERCENT}", 2),),
        f"clamp definite.npy {ONE_PERCENT} float64",
    ),
    "fit-update": Job(
        "fit-update layer.npz:grad layer.npz:update layer.npz:A layer.npz:G",
        (Peer("eigh_pair layer.npz", 1 / 2),),
    ),
    "history": Job(
        "history run",
        (Peer("history_torch run", 5), Peer("history_mapped run", 1.5), Peer("history_dots run")),
    ),
    "check-moments": Job(
        "check moments.pt --damping 1e-3", (Peer("check_and_read checkpoint.pt moments.pt", 1),)
    ),
    "check-bases": Job(
        "check bases.pt --damping 1e-3", (Peer("kfac check factors.pt --damping 1e-3", 1 / 1.3),)
    ),
    "check-resnet": Job(
        "check resnet50.h5 --damping 1e-3", (Peer("cond_loop resnet50.h5 1e-3", 6),)
    ),
    "recording": Job("factors recording.h5"),
}
SCALE = {
    "history-x10": Job("history run_x10"),
    "recording-x10": Job("factors recording_x10.h5"),
    "conv-stat-x10": Job("conv-stat patches_x10.npy grads_x10.npy"),
    "bn-stats-x10": Job("bn-stats patches_x10.npy"),
    "factors-x10": Job(f"factors acts_x10.npy acts_grads_x10.npy {LAYER}"),
    "check-x10": Job("check resnet50_x10.h5 --damping 1e-3"),
}
EVERY = JOBS | LARGE | SCALE


def peer_command(text: str) -> list[str]:
    """Return the process that the `command` of a Peer stands for."""
    name, *arguments = shlex.split(text)
    if name == "import":
        return [sys.executable, "-c", text]
    if name == "kfac":
        return [KFAC, *arguments]
    if name == "h5diff":
        return [name, *arguments]
    return [sys.executable, PEERS, name, *arguments]


@contextmanager
def hogs(number: int) -> Iterator[None]:
    """Keep `number` cores busy during the block."""
    running = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(number)]
    try:
        yield
    finally:
        for process in running:
            process.kill()
            process.wait()


def seconds(command: list[str]) -> float:
    """Run `command`, and return how long it took."""
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def best_seconds(commands: list[list[str]], turns: int) -> list[float]:
    """Run `commands` in turns, and return the least time of each."""
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(turns):
        for command, taken in zip(commands, times, strict=True):
            if sum(taken) >= PATIENCE:
                continue
            taken.append(seconds(command))
            if taken[-1] < LONG:
                taken.append(seconds(command))
    return [min(taken) for taken in times]


def peak_mebibytes(command: list[str]) -> float:
    """Run `command` with its output to out.txt, and return the most memory that it held.

    This takes a run of its own, since watching takes time from what is watched.
    """
    peak = 0
    with open("out.txt", "w") as out:
        process = psutil.Popen(command, stdout=out, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.002)
    return peak / 2**20


def answer(job: Job) -> np.ndarray:
    """Return what kfac last gave for `job`, in the form that its peers give it."""
    if "out.npz" in job.words:
        with np.load("out.npz") as factors:
            return np.concatenate([factors["A"].ravel(), factors["G"].ravel()])
    if "out.npy" in job.words:
        return np.load("out.npy")
    return np.loadtxt("out.txt")


def error(job: Job) -> str:
    """Return the table's cell for how far kfac's answer is from the job's reference."""
    if not job.reference:
        return "-"
    seconds(peer_command(job.reference))
    expected = np.load("peer.npy")
    actual = answer(job)
    if np.array_equal(actual, expected):
        return "0"
    return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.0e}"


def verdict(ratio: float, target: float | None) -> str:
    """Return the table's cell for a target."""
    if target is None:
        return "-"
    return f"{target:.3g}x" if ratio >= target else f"{target:.3g}x MISSED"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def measure(name: str, job: Job, turns: int) -> None:
    """Time `job`, and print a row for each of its peers."""
    ours = [KFAC, *shlex.split(job.kfac)]
    memory = peak_mebibytes(ours)
    if seconds(ours) < SHORT:
        turns *= SHORT_TURNS
    peers = [peer_command(peer.command) for peer in job.peers]
    our_time, *peer_times = best_seconds([ours, *peers], turns)
    our_cells = name, f"{our_time:.2f} s", f"{memory:.0f} MiB", error(job)
    for peer, peer_time in zip(job.peers, peer_times, strict=True):
        ratio = peer_time / our_time
        peer_cells = peer.command.split()[0], f"{peer_time:.2f} s", f"{ratio:.2f}x"
        print_row(*our_cells, *peer_cells, verdict(ratio, peer.target))
    if not job.peers:
        print_row(*our_cells, "-", "-", "-", "-")


def chosen_jobs(options: argparse.Namespace) -> list[str]:
    """Return the names of the jobs that the command line asks for."""
    if options.jobs:
        return options.jobs
    if options.scale:
        return list(SCALE)
    return list(LARGE if options.large else JOBS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where inputs are made and kept")
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(EVERY)}".replace("%", "%%"))
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--large", action="store_true", help="run the large jobs (7 GB)")
    parser.add_argument("--scale", action="store_true", help="run the ten-times jobs (11 GB)")
    parser.add_argument("--keep", action="store_true", help="keep the inputs for the next run")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    # An installed package has its bytecode compiled, so an editable one must be allowed to.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # OPENBLAS_CORETYPE can hold BLAS to an older processor's kernels, at half the speed.
    kernels = {pool.get("architecture", pool["internal_api"]) for pool in threadpool_info()}
    print(f"BLAS kernels: {', '.join(sorted(kernels))}\n")
    print_row("Job", "kfac", "Memory", "Error", "Peer", "Its time", "Ratio", "Target")
    print("|---|---|---|---|---|---|---|---|")
    names = chosen_jobs(options)
    for name, following in zip(names, [*names[1:], None], strict=True):
        job = EVERY[name]
        for word in job.words:
            inputs.ensure(Path(), word)
        os.sync()  # or else the inputs would be written out while the clock runs
        with hogs(os.cpu_count() if job.busy else 0):
            measure(name, job, options.turns)
        if not options.keep:
            needed_next = EVERY[following].words if following else set()
            for word in job.words - needed_next:
                inputs.remove(Path(), word)


if __name__ == "__main__":
    main()
