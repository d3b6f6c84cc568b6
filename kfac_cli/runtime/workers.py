"""Runs tasks: here, on threads, in processes, or on a Dask cluster. The tasks are the same."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from kfac_cli.errors import KfacError, LimitError
from kfac_cli.machine import CoreWatch, cpu_allowance, free_memory
from kfac_cli.numerics.accumulate import STREAMING_MEMORY, Range, Total, merged, side_by_side
from kfac_cli.numerics.solvers.dense import WIDE
from kfac_cli.runtime import local, progress
from kfac_cli.runtime.context import LIBRARY, Runtime
from kfac_cli.spelling import option

T = TypeVar("T")

# Processes take half a second to start, which this much work (a sum of width**3) repays.
PROCESS_WORK = 2 * 2048**3
# What a process takes once NumPy and SciPy are loaded.
PROCESS_MEMORY = 150 * 2**20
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
    """What may run a command's tasks: `jobs` cores here, or the cluster at `scheduler`."""

    jobs: int | None = None
    scheduler: str | None = None
    runtime: Runtime = LIBRARY

    @property
    def cores(self) -> int:
        """How many cores of this machine may be used."""
        return self.jobs or cpu_allowance()

    def track(self, items: Iterable[T], total: int, label: str) -> Iterator[T]:
        """Yield `items`. In kfac's own process, a bar on the terminal counts them up to `total`."""
        if self.runtime.own_process:
            return progress.track(items, total, label)
        return iter(items)

    def total(self, tasks: Sequence[Range[Total]], label: str = "Reading") -> Total:
        """Run the ranges of a streaming command, and return their parts merged in order."""
        at_once = side_by_side(tasks)
        if self.scheduler:
            sent: Sequence[Callable[[], Total]] = tasks
            if at_once > 1:
                # As they would run here, since BLAS rounds otherwise on several threads.
                sent = [partial(local.with_one_blas_thread, task) for task in tasks]
            parts = _on_cluster(self.scheduler, sent, bulky=True)
            return merged(self.track(parts, len(tasks), label))
        if len(tasks) == 1 and not self.jobs:
            return merged(self.track(local.on_threads(tasks, 1), 1, label))
        if at_once > 1:
            threads = min(self.cores, at_once)
            limit = self._blas_threads(1)
        else:
            # One task at a time, so the cores go to BLAS.
            threads = 1
            is_wide = STREAMING_MEMORY / 2 < tasks[0].footprint < math.inf
            limit = self.every_free_core(WIDE if is_wide else 0)
        with limit:
            return merged(self.track(local.on_threads(tasks, threads), len(tasks), label))

    def each(self, jobs: Sequence[Job[T]], label: str = "Analysing") -> list[T | KfacError]:
        """Return the result or the error of each job, in the order given."""
        # The widest first, so that no worker is left with a long job at the end.
        order = sorted(range(len(jobs)), key=lambda i: -jobs[i].width)
        ordered = [jobs[i] for i in order]
        if self.scheduler and jobs:
            results = _on_cluster(self.scheduler, ordered, bulky=False)
        else:
            results = self._locally(ordered)
        by_place = dict(zip(order, self.track(results, len(jobs), label), strict=True))
        return [by_place[i] for i in range(len(jobs))]

    def stream(self, jobs: Sequence[Job[T]], label: str) -> Iterator[T | KfacError]:
        """Yield what `each` returns, for jobs that mostly read. Few results are held at a time."""
        if self.scheduler:
            yield from self.track(_on_cluster(self.scheduler, jobs, bulky=True), len(jobs), label)
            return
        most_held = max((job.held for job in jobs), default=0)
        fitting = free_memory() // max(1, 2 * most_held)
        threads = max(1, min(self.cores, len(jobs), READERS, fitting))
        with self._blas_threads(1):
            yield from self.track(local.on_threads(jobs, threads), len(jobs), label)

    @contextmanager
    def every_free_core(self, width: int) -> Iterator[None]:
        """Give BLAS the idle cores, for one piece of work at a time on matrices `width` wide.

        BLAS's threads wait for one another by spinning, so one that shares its core holds up all.
        """
        threads = self.cores
        if threads > 1 and width >= WIDE:
            watch = CoreWatch()
            import scipy.linalg  # noqa: F401  (the wide solvers need it, so no time is lost)

            threads = min(threads, watch.free_cores() or threads)
        with self._blas_threads(threads):
            yield

    def _blas_threads(self, threads: int) -> AbstractContextManager[None]:
        return local.blas_threads(threads, set_environment=self.runtime.own_process)

    def _locally(self, jobs: list[Job[T]]) -> Iterator[T | KfacError]:
        """Yield the results of `jobs`, which are in falling order of width."""
        alone = self._count_alone(jobs)
        if alone:
            with self.every_free_core(jobs[0].width):
                yield from (job() for job in jobs[:alone])
        rest = jobs[alone:]
        if not rest:
            return
        if self._repays_processes(_work(rest)):
            processes = max(1, min(self.cores, len(rest), _fitting(rest[0])))
            yield from local.in_processes(rest, processes)
        elif rest[0].width > TINY:
            with self._blas_threads(1):
                yield from (job() for job in rest)
        else:
            yield from (job() for job in rest)

    def _count_alone(self, jobs: list[Job[T]]) -> int:
        """Return how many of the first jobs get every core, one after the other.

        A wide job does if it is most of the work that is left, or too large to share the memory.
        """
        work_left = _work(jobs)
        for place, job in enumerate(jobs):
            has_equals = self._repays_processes(work_left) and job.width**3 <= work_left / 2
            if job.width < WIDE or (has_equals and _fitting(job) > 1):
                return place
            work_left -= job.width**3
        return len(jobs)

    def _repays_processes(self, work: int) -> bool:
        return work > PROCESS_WORK and self.runtime.own_process and self.cores > 1


def _on_cluster(address: str, tasks: Sequence[Callable[[], T]], bulky: bool) -> Iterator[T]:
    from kfac_cli.runtime import cluster

    return cluster.run(address, tasks, bulky)


def _work(jobs: Sequence[Job[T]]) -> int:
    """Return the cost of factorising each job's matrix, as the sum of width**3."""
    return sum(job.width**3 for job in jobs)


def _fitting(job: Job[T]) -> int:
    """Return how many processes with a job of this size fit in four fifths of the free memory."""
    each = 8 * job.copies * job.width**2 + PROCESS_MEMORY
    return math.floor(0.8 * free_memory() / each)
