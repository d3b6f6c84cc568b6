"""Times each job as a whole process, in turns with its peers, and prints a Markdown table.

    python benchmarks/run.py DATA_FOLDER [JOB...] [--turns N] [--large | --scale] [--keep]

A time is the median of the turns, after one run that fills the page cache. Memory is the peak
of kfac's processes together. The error is ||x - reference|| / ||reference||, against float64.
"""

import argparse
import os
import shlex
import statistics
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

KFAC = str(Path(sys.executable).with_name("kfac"))
PEERS = str(Path(__file__).resolve().with_name("peers.py"))
# Between the 46th and the 47th smallest eigenvalue, so that 1% lie under it.
ONE_PERCENT = f"{(inputs.WIDTH - 45.5) ** -1.5:.8g}"
# A command that has taken so many seconds gets no further turn.
PATIENCE = 12
LAYER = "--kernel 3 --padding 1 -o out.npz --force"


class Job(NamedTuple):
    kfac: str
    peers: dict[str, float] = {}  # noqa: RUF012  (a peer's command, and the ratio to reach)
    reference: str = ""
    busy: bool = False  # other processes keep every core busy meanwhile


JOBS = {
    "condition": Job(
        "condition definite.npy --field condition",
        {"cond definite.npy": 12, "eigvalsh definite.npy": 3.5},
        "eigvalsh definite.npy",
    ),
    "condition-busy": Job(
        "condition definite.npy", {"kfac condition definite.npy --jobs 1": 1 / 1.3}, busy=True
    ),
    "conv-stat": Job(
        "conv-stat patches.npy grads.npy -o out.npy --force",
        {"product patches.npy grads.npy": 1},
        "product patches.npy grads.npy float64",
    ),
    "bn-stats": Job(
        "bn-stats patches.npy -o out.npy --force",
        {"moments patches.npy": 1.25},
        "moments patches.npy float64",
    ),
    "compare-equal": Job("compare same.h5 left.h5", {"h5diff same.h5 left.h5": 1.4}),
    "compare-close": Job("compare nudged.h5 left.h5", {"h5diff -p 1e-4 nudged.h5 left.h5": 1.4}),
    "factors": Job(
        f"factors acts.npy acts_grads.npy {LAYER}",
        {"im2col acts.npy acts_grads.npy": 2, "unfold acts.npy acts_grads.npy": 4},
        "im2col acts.npy acts_grads.npy float64",
    ),
    "inspect": Job("inspect checkpoint.pt", {"columns checkpoint.pt": 1.5}),
    "check": Job(
        "check checkpoint.pt --damping 1e-3",
        {"cholesky_numpy checkpoint.pt 1e-3": 1 / 1.3, "cholesky_loop checkpoint.pt 1e-3": 1 / 1.3},
    ),
    "check-narrow": Job(
        "check 50000.safetensors --damping 1e-3",
        {"kfac check 5000.safetensors --damping 1e-3": 1 / 11},
    ),
    "start-up": Job("condition small.npy", {"import numpy": 1 / 2.2}),
}
LARGE = {
    "condition-damped": Job(
        "condition singular.npy --damping 1e-3 --field condition",
        {"eigvalsh singular.npy 1e-3": 2},
        "eigvalsh singular.npy 1e-3",
    ),
    "condition-singular": Job(
        "condition singular.npy --field condition",
        {"eigvalsh singular.npy": 1.5},
        "eigvalsh singular.npy",
    ),
    "regularize-within": Job(
        "regularize definite.npy --min-eigenvalue 1e-7 -o out.npy --force",
        {"clamp definite.npy 1e-7": 6},
        "clamp definite.npy 1e-7 float64",
    ),
    "regularize-1%": Job(
        f"regularize definite.npy --min-eigenvalue {ONE_PERCENT} -o out.npy --force",
        {f"clamp definite.npy {ONE_PERCENT}": 2},
        f"clamp definite.npy {ONE_PERCENT} float64",
    ),
    "history": Job(
        "history run", {"history_torch run": 5, "history_mapped run": 1.5, "history_dots run": 0}
    ),
    "check-moments": Job(
        "check moments.pt --damping 1e-3", {"check_and_read checkpoint.pt moments.pt": 1}
    ),
    "check-bases": Job(
        "check bases.pt --damping 1e-3", {"kfac check factors.pt --damping 1e-3": 1 / 1.3}
    ),
    "check-resnet": Job("check resnet50.h5 --damping 1e-3", {"cond_loop resnet50.h5 1e-3": 6}),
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
    name, *words = shlex.split(text)
    if name == "import":
        return [sys.executable, "-c", text]
    return [*{"kfac": [KFAC], "h5diff": [name]}.get(name, [sys.executable, PEERS, name]), *words]


def words_of(job: Job) -> set[str]:
    return set(" ".join([job.kfac, *job.peers]).split())


@contextmanager
def hogs(number: int) -> Iterator[None]:
    running = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(number)]
    try:
        yield
    finally:
        for process in running:
            process.kill()
            process.wait()


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def peak_mebibytes(command: list[str]) -> float:
    """Sampled in a run of its own, since watching takes time from what is watched."""
    with open("out.txt", "w") as out:
        process, peak = psutil.Popen(command, stdout=out, stderr=subprocess.DEVNULL), 0
        while process.poll() is None:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.002)
    return peak / 2**20


def error(job: Job) -> str:
    if not job.reference:
        return "-"
    seconds([sys.executable, PEERS, *shlex.split(job.reference)])
    expected = np.load("peer.npy")
    if "out.npz" in job.kfac:
        actual = np.concatenate([np.load("out.npz")[side].ravel() for side in "AG"])
    else:
        actual = np.load("out.npy") if "out.npy" in job.kfac else np.loadtxt("out.txt")
    if np.array_equal(actual, expected):
        return "0"
    return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.0e}"


def measure(name: str, job: Job, turns: int) -> None:
    ours = [KFAC, *shlex.split(job.kfac)]
    peers = {text: peer_command(text) for text in job.peers}
    memory, times = peak_mebibytes(ours), {text: [] for text in ["kfac", *peers]}
    # A short job needs many turns before its median is steady.
    for _ in range(turns * (5 if seconds(ours) < 0.4 else 1)):
        for text, command in {"kfac": ours, **peers}.items():
            if sum(times[text]) < PATIENCE:
                times[text].append(seconds(command))
    median = {text: statistics.median(values) for text, values in times.items()}
    mine = f"| {name} | {median['kfac']:.2f} s | {memory:.0f} MiB | {error(job)} |"
    for text in peers:
        ratio, target = median[text] / median["kfac"], job.peers[text]
        goal = f"{target:.3g}x{'' if ratio >= target else ' MISSED'}" if target else "-"
        verdict = f"{ratio:.2f}x | {goal}"
        print(f"{mine} {text.split()[0]} | {median[text]:.2f} s | {verdict} |", flush=True)
    if not peers:
        print(f"{mine} - | - | - | - |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where inputs are made and kept")
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(EVERY)}".replace("%", "%%"))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--large", action="store_true", help="run the large jobs (4 GB)")
    parser.add_argument("--scale", action="store_true", help="run the ten-times jobs (11 GB)")
    parser.add_argument("--keep", action="store_true", help="keep the inputs for the next run")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    # An installed package has its bytecode compiled, so an editable one must be allowed to.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("| Job | kfac | Memory | Error | Peer | Its time | Ratio | Target |")
    print("|---|---|---|---|---|---|---|---|")
    names = options.jobs or [*(SCALE if options.scale else LARGE if options.large else JOBS)]
    for name, following in zip(names, [*names[1:], None], strict=True):
        job = EVERY[name]
        for word in words_of(job):
            inputs.ensure(Path(), word)
        os.sync()  # or else the inputs would be written out while the clock runs
        with hogs(job.busy * os.cpu_count()):
            measure(name, job, options.turns)
        for word in words_of(job) - words_of(EVERY.get(following, Job(""))):
            if not options.keep:
                inputs.remove(Path(), word)


if __name__ == "__main__":
    main()
