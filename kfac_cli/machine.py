"""How many processors and how much memory this process may use."""

import math
import os
import resource
from contextvars import ContextVar
from pathlib import Path

# Is this kfac's own process? In a caller's, it draws no progress bar and starts no process.
OWN_PROCESS = ContextVar("own_process", default=False)


def cpu_allowance() -> int:
    """The processors this process may run on, capped by a container's CPU quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _numbers("/sys/fs/cgroup/cpu.max") or (
        _numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us")
        + _numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2:
        return min(cpus or 1, math.ceil(quota[0] / quota[1]))
    return cpus or 1


def free_memory() -> int:
    """Bytes that can still be allocated, under the machine's, a container's and ulimit's bounds."""
    page = os.sysconf("SC_PAGE_SIZE")
    bounds = [os.sysconf("SC_PHYS_PAGES") * page]
    bounds += [kib * 1024 for kib in _numbers("/proc/meminfo", "MemAvailable:")]
    # A container's usage counts page cache, which the kernel gives back, so only its
    # anonymous memory is taken off.
    for folder, cap, key in (
        ("/sys/fs/cgroup", "memory.max", "anon "),
        ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "),
    ):
        used = sum(_numbers(f"{folder}/memory.stat", key))
        bounds += [limit - used for limit in _numbers(f"{folder}/{cap}")]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        bounds.append(address_space - sum(_numbers("/proc/self/statm")[:1]) * page)
    return max(0, min(bounds))


def _numbers(path: str, key: str = "") -> list[int]:
    """The whole numbers on the lines of a kernel file that start with `key`, if it exists."""
    try:
        lines = Path(path).read_text().splitlines()
    except OSError:
        return []
    return [int(w) for line in lines if line.startswith(key) for w in line.split() if w.isdigit()]
