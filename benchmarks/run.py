"""Times each job as a whole process, in turns with its peers, and prints a Markdown table.

    python benchmarks/run.py DATA_FOLDER [JOB...] [--turns N] [--torch PYTHON] [--scale]

A time is the median of the turns, after one run that fills the page cache. Memory is the peak
of kfac's processes together. The error is ||x - reference|| / ||reference||, against float64.
"""

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import inputs
import numpy as np
import psutil

KFAC = str(Path(sys.executable).with_name("kfac"))
PEERS = str(Path(__file__).resolve().with_name("peers.py"))
# Between the 46th and the 47th smallest eigenvalue, so that 1% lie under it.
ONE_PERCENT = f"{(inputs.WIDTH - 45.5) ** -1.5:.8g}"
LAYER = "--kernel 3 --padding 1 -o out.npz --force"


class Job(NamedTuple):
    kfac: str
    peers: dict[str, float] = {}  # noqa: RUF012  (a peer's command, and the ratio to reach)
    reference: str = ""


JOBS = {
    "condition": Job(
        "condition definite.npy --field condition",
        {"cond definite.npy": 12, "eigvalsh definite.npy": 3.5},
        "eigvalsh definite.npy",
    ),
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
    "check": Job("check resnet50.h5 --damping 1e-3", {"cond_loop resnet50.h5 1e-3": 6}),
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
        {"im2col acts.npy acts_grads.npy": 1.5, "unfold acts.npy acts_grads.npy": 4},
        "im2col acts.npy acts_grads.npy float64",
    ),
    "start-up": Job("condition small.npy", {"import numpy": 1 / 2.2}),
}
SCALE = {
    "conv-stat-x10": Job("conv-stat patches_x10.npy grads_x10.npy"),
    "bn-stats-x10": Job("bn-stats patches_x10.npy"),
    "factors-x10": Job(f"factors acts_x10.npy acts_grads_x10.npy {LAYER}"),
    "check-x10": Job("check resnet50_x10.h5 --damping 1e-3"),
    "condition-14336": Job("condition huge.npy --field condition"),
}


def peer_command(text: str, torch: str | None) -> list[str] | None:
    """None when the peer's program is not installed."""
    words = shlex.split(text)
    if words[0] == "h5diff":
        return words if shutil.which("h5diff") else None
    if words[0] == "import":
        return [sys.executable, "-c", text]
    python = torch if words[0] == "unfold" else sys.executable
    return [python, PEERS, *words] if python else None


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


def measure(name: str, job: Job, turns: int, torch: str | None) -> None:
    ours = [KFAC, *shlex.split(job.kfac)]
    for word in ours:
        inputs.ensure(Path(), word)
    peers = {text: command for text in job.peers if (command := peer_command(text, torch))}
    memory, times = peak_mebibytes(ours), {text: [] for text in ["kfac", *peers]}
    # A short job needs many turns before its median is steady.
    for _ in range(turns * (5 if seconds(ours) < 0.4 else 1)):
        for text, command in {"kfac": ours, **peers}.items():
            times[text].append(seconds(command))
    median = {text: statistics.median(values) for text, values in times.items()}
    mine = f"| {name} | {median['kfac']:.2f} s | {memory:.0f} MiB | {error(job)} |"
    for text in peers:
        ratio, target = median[text] / median["kfac"], job.peers[text]
        verdict = f"{ratio:.2f}x | {target:.3g}x{'' if ratio >= target else ' MISSED'}"
        print(f"{mine} {text.split()[0]} | {median[text]:.2f} s | {verdict} |", flush=True)
    if not peers:
        print(f"{mine} - | - | - | - |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where inputs are made and kept")
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS | SCALE)}".replace("%", "%%"))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--torch", help="a Python that has PyTorch, for the unfold peer")
    parser.add_argument("--scale", action="store_true", help="run the ten-times jobs (20 GB)")
    options = parser.parse_args()
    torch = options.torch and os.path.abspath(options.torch)
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    # An installed package has its bytecode compiled, so an editable one must be allowed to.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("| Job | kfac | Memory | Error | Peer | Its time | Ratio | Target |")
    print("|---|---|---|---|---|---|---|---|")
    for name in options.jobs or (SCALE if options.scale else JOBS):
        measure(name, (JOBS | SCALE)[name], options.turns, torch)


if __name__ == "__main__":
    main()
