"""How many processors and how much memory this process may use."""

import math
import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), "/proc/self/cgroup"
# The kernel counts idle time in hundredths of a second, so a shorter look tells little.
STAT, WATCH = "/proc/stat", 0.06


def cpu_allowance() -> int:
    """The processors this process may run on, capped by a container's CPU quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cpus or 1]
    for folder in _cgroups("cpu"):
        quota = _numbers(f"{folder}/cpu.max") or (
            _numbers(f"{folder}/cpu.cfs_quota_us") + _numbers(f"{folder}/cpu.cfs_period_us")
        )
        limits += [math.ceil(quota[0] / quota[1])] if len(quota) == 2 else []
    return min(limits)


@contextmanager
def watching_cores() -> Iterator[list[int]]:
    """Gives a list, which after the block holds how many cores other processes left to this one.

    It stays empty where the kernel does not tell. The block takes at least WATCH seconds.
    """
    found: list[int] = []
    (idle, total), own, start = _ticks(), time.process_time(), time.perf_counter()
    yield found
    time.sleep(max(0.0, start + WATCH - time.perf_counter()) if total else 0)
    (idle_now, total_now), seconds = _ticks(), time.perf_counter() - start
    if total_now > total:
        cores = len(os.sched_getaffinity(0)) * (idle_now - idle) / (total_now - total)
        found.append(max(1, round(cores + (time.process_time() - own) / seconds)))


def _ticks() -> tuple[int, int]:
    """The idle and the total time of the processors that this process may run on."""
    lines = [line.split() for line in _lines(STAT)]
    mine = {f"cpu{n}" for n in os.sched_getaffinity(0)} if lines else set()
    rows = [[int(n) for n in line[1:8]] for line in lines if line[0] in mine]
    return sum(row[3] + row[4] for row in rows), sum(map(sum, rows))


def free_memory() -> int:
    """Bytes that can still be allocated, under the machine's, a container's and ulimit's bounds."""
    page = os.sysconf("SC_PAGE_SIZE")
    bounds = [os.sysconf("SC_PHYS_PAGES") * page]
    bounds += [kib * 1024 for kib in _numbers("/proc/meminfo", "MemAvailable:")]
    # A container's usage counts page cache, which the kernel gives back, so only its
    # anonymous memory is taken off.
    for folder in _cgroups("memory"):
        for cap, key in (("memory.max", "anon "), ("memory.limit_in_bytes", "total_rss ")):
            for limit in _numbers(f"{folder}/{cap}"):
                bounds.append(limit - sum(_numbers(f"{folder}/memory.stat", key)))
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        bounds.append(address_space - sum(_numbers("/proc/self/statm")[:1]) * page)
    return max(0, min(bounds))


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's control group and of all above it, whose limits bind too."""
    folders = [CGROUPS, CGROUPS / controller]
    for line in _lines(MEMBERSHIP):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = folders[bool(controllers)], Path(path.lstrip("/"))
            folders += [top / part for part in (own, *own.parents)]
    return list(dict.fromkeys(folders))


def _numbers(path: str, key: str = "") -> list[int]:
    """The whole numbers on the lines of a kernel file that start with `key`."""
    lines = (line for line in _lines(path) if line.startswith(key))
    return [int(word) for line in lines for word in line.split() if word.isdigit()]


def _lines(path: str) -> list[str]:
    try:
        return Path(path).read_text().splitlines()
    except OSError:
        return []
