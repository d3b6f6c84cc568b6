"""How many processors and how much memory this process may use."""

import math
import os
import resource
import time
from pathlib import Path
from typing import NamedTuple

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = "/proc/self/cgroup"
# A control group's file with its memory limit, and the key in `memory.stat` of its anonymous
# memory, in version 2 and in version 1.
MEMORY_FILES = ("memory.max", "anon "), ("memory.limit_in_bytes", "total_rss ")
# The kernel counts idle time in hundredths of a second, so a shorter look tells little.
WATCH_SECONDS = 0.06


def cpu_allowance() -> int:
    """Return how many processors this process may run on, capped by a container's CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        numbers = _numbers(f"{folder}/cpu.max")
        if not numbers:
            numbers = _numbers(f"{folder}/cpu.cfs_quota_us")
            numbers += _numbers(f"{folder}/cpu.cfs_period_us")
        # With no quota there is only the period, since the quota is written "max" or -1.
        if len(numbers) == 2:
            quota, period = numbers
            limits.append(math.ceil(quota / period))
    return min(limits)


class CoreWatch:
    """Watches, from when it is made, how many cores other processes leave to this one."""

    def __init__(self) -> None:
        self._ticks = _ticks()
        self._own_time = time.process_time()
        self._start = time.perf_counter()

    def free_cores(self) -> int | None:
        """Return the cores that were idle or were this process's, or None if that is not told.

        It first waits until the watch has lasted WATCH_SECONDS.
        """
        if self._ticks.total:  # or else the kernel does not tell, and waiting gains nothing
            time.sleep(max(0.0, self._start + WATCH_SECONDS - time.perf_counter()))
        ticks = _ticks()
        seconds = time.perf_counter() - self._start
        if ticks.total <= self._ticks.total:
            return None
        idle_share = (ticks.idle - self._ticks.idle) / (ticks.total - self._ticks.total)
        idle_cores = len(os.sched_getaffinity(0)) * idle_share
        own_cores = (time.process_time() - self._own_time) / seconds
        return max(1, round(idle_cores + own_cores))


class _Ticks(NamedTuple):
    """Processor time since the machine started, in the kernel's ticks."""

    idle: int
    total: int


def _ticks() -> _Ticks:
    """Return the time of the processors that this process may run on, or zeros if not told."""
    lines = _lines("/proc/stat")
    if not lines:
        return _Ticks(0, 0)
    allowed = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    idle = 0
    total = 0
    for line in lines:
        name, *columns = line.split()
        if name in allowed:
            user, nice, system, unused, waiting, irq, softirq = map(int, columns[:7])
            idle += unused + waiting
            total += user + nice + system + unused + waiting + irq + softirq
    return _Ticks(idle, total)


def free_memory() -> int:
    """Return the bytes that the machine, a container and ulimit still let this process take."""
    page = os.sysconf("SC_PAGE_SIZE")
    bounds = [os.sysconf("SC_PHYS_PAGES") * page]
    bounds += [kib * 1024 for kib in _numbers("/proc/meminfo", "MemAvailable:")]
    # A container's usage counts page cache, which the kernel gives back, so only its
    # anonymous memory is taken off.
    for folder in _cgroups("memory"):
        for limit_file, usage_key in MEMORY_FILES:
            for limit in _numbers(f"{folder}/{limit_file}"):
                bounds.append(limit - sum(_numbers(f"{folder}/memory.stat", usage_key)))
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        sizes = _numbers("/proc/self/statm")
        mapped_pages = sizes[0] if sizes else 0
        bounds.append(address_space - mapped_pages * page)
    return max(0, min(bounds))


def _cgroups(controller: str) -> list[Path]:
    """Return the folders of this process's control group and of those above, which bind it too."""
    folders = [CGROUPS, CGROUPS / controller]
    for line in _lines(MEMBERSHIP):
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2, which has one tree for them all
            top = CGROUPS
        elif controller in controllers.split(","):
            top = CGROUPS / controller
        else:
            continue
        own = Path(path.lstrip("/"))
        folders += [top / group for group in (own, *own.parents)]
    return list(dict.fromkeys(folders))


def _numbers(path: str, key: str = "") -> list[int]:
    """Return the whole numbers on the lines of a kernel file that start with `key`."""
    numbers = []
    for line in _lines(path):
        if line.startswith(key):
            numbers += [int(word) for word in line.split() if word.isdigit()]
    return numbers


def _lines(path: str) -> list[str]:
    """Return the lines of a kernel file, or none where this system lacks it."""
    try:
        return Path(path).read_text().splitlines()
    except OSError:
        return []
