"""Runs tasks: here, on threads, in processes, or on a Dask cluster. The tasks are the same."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from kfac_cli.errors import KfacError, LimitError
from kfac_cli.machine import OWN_PROCESS, cpu_allowance, free_memory, watching_cores
from kfac_cli.numerics.accumulate import Range, Total, merged
from kfac_cli.numerics.solvers.dense import WIDE
from kfac_cli.runtime import local
from kfac_cli.runtime.progress import track
from kfac_cli.spelling import option

T = TypeVar("T")

# What the threads of a streaming command may hold between them.
STREAMING_MEMORY = 110 * 2**20
# Processes take half a second to start, which this much work (a sum of width**3) repays.
PROCESS_WORK = 2 * 2048**3
# BLAS works on one thread below this width whatever it is allowed.
TINY = 64
# More threads than this that only read would wait on the disk and on one another.
READERS = 8


@dataclass
class Job(Generic[T]):
    """Work on one array. It returns its error, so that one bad array does not hide the rest."""

    run: Callable[[], T]
    label: str
    width: int = 0  # of the matrix that it holds whole
    held: int = 0  # the bytes that a job which mostly reads may hold
    copies: float = 1.25  # of that matrix in float64, which it holds at once

    def __call__(self) -> T | KfacError:
        try:
            return self.run()
        except KfacError as error:
            return error
        except MemoryError:
            return LimitError(f"{self.label}: there is not enough memory. Try {option('jobs', 1)}.")


class Workers(NamedTuple):
    jobs: int | None = None
    scheduler: str | None = None

    def total(self, tasks: Sequence[Range[Total]], label: str = "Reading") -> Total:
        """Run the ranges of a streaming command, and merge their parts in order."""
        if self.scheduler:
            from kfac_cli.runtime import cluster

            return merged(track(cluster.run(self.scheduler, tasks, True), len(tasks), label))
        if len(tasks) == 1 and not self.jobs:
            return merged(track((task() for task in tasks), 1, label))
        cpus = self.jobs or cpu_allowance()
        room = int(STREAMING_MEMORY / max(task.footprint for task in tasks))
        side_by_side = room > 1 and len(tasks) > 1
        wide = STREAMING_MEMORY / 2 < tasks[0].footprint < math.inf
        with local.blas_threads(1) if side_by_side else self.every_free_core(WIDE * wide):
            parts = local.on_threads(tasks, min(cpus, room) if side_by_side else 1)
            return merged(track(parts, len(tasks), label))

    def each(self, jobs: Sequence[Job[T]], label: str = "Analysing") -> list[T | KfacError]:
        """The result or the error of each job, in the order given."""
        # The widest first, so that no worker is left with a long job at the end.
        order = sorted(range(len(jobs)), key=lambda i: -jobs[i].width)
        ordered = [jobs[i] for i in order]
        if self.scheduler and jobs:
            from kfac_cli.runtime import cluster

            results = cluster.run(self.scheduler, ordered, False)
        else:
            results = self._locally(ordered)
        done = dict(zip(order, track(results, len(jobs), label), strict=True))
        return [done[i] for i in range(len(jobs))]

    def stream(self, jobs: Sequence[Job[T]], label: str) -> Iterator[T | KfacError]:
        """As `each`, for jobs that mostly read. Only a few results are held at a time."""
        if self.scheduler:
            from kfac_cli.runtime import cluster

            yield from track(cluster.run(self.scheduler, jobs, True), len(jobs), label)
            return
        with local.blas_threads(1):
            room = free_memory() // max([1, *(2 * job.held for job in jobs)])
            threads = max(1, min(self.jobs or cpu_allowance(), len(jobs), READERS, room))
            yield from track(local.on_threads(jobs, threads), len(jobs), label)

    @contextmanager
    def every_free_core(self, width: int) -> Iterator[None]:
        """For one piece of work at a time, on matrices up to `width` wide.

        BLAS's threads wait for one another by spinning, so one that shares its core holds up all.
        """
        threads = self.jobs or cpu_allowance()
        if threads > 1 and width >= WIDE:
            with watching_cores() as free:
                import scipy.linalg  # noqa: F401  (the wide solvers need it, so no time is lost)
            threads = min([threads, *free])
        with local.blas_threads(threads):
            yield

    def _locally(self, jobs: list[Job[T]]) -> Iterator[T | KfacError]:
        cpus, work = self.jobs or cpu_allowance(), sum(job.width**3 for job in jobs)
        alone, spawning = 0, cpus > 1 and OWN_PROCESS.get()
        for job in jobs:
            # A job that is most of what is left, or too large to share memory, gets every core.
            shared = spawning and work > PROCESS_WORK and job.width**3 <= work / 2
            if job.width < WIDE or (shared and _fitting(job) > 1):
                break
            work, alone = work - job.width**3, alone + 1
        if alone:
            with self.every_free_core(jobs[0].width):
                yield from (job() for job in jobs[:alone])
        rest = jobs[alone:]
        if rest and spawning and work > PROCESS_WORK:
            yield from local.in_processes(rest, max(1, min(cpus, len(rest), _fitting(rest[0]))))
        elif rest and rest[0].width > TINY:
            with local.blas_threads(1):
                yield from (job() for job in rest)
        else:
            yield from (job() for job in rest)


def _fitting(job: Job[T]) -> int:
    """How many processes with a job of this size the free memory holds."""
    return math.floor(0.8 * free_memory() / (8 * job.copies * job.width**2 + 150 * 2**20))
