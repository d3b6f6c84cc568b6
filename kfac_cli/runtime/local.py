"""Threads and processes on this machine, and the number of threads that BLAS may use."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from kfac_cli.errors import WorkerError
from kfac_cli.runtime import serialisation
from kfac_cli.runtime.interrupts import on_interrupt
from kfac_cli.spelling import option

T = TypeVar("T")
Ticket = TypeVar("Ticket")

BLAS_VARIABLES = "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"


_limiting = threading.Lock()


@contextmanager
def blas_threads(threads: int, set_environment: bool) -> Iterator[None]:
    """Hold BLAS to at most `threads` during the block. A lower limit that the user has set stands.

    With `set_environment` it also holds for SciPy's BLAS, which may load later, and new processes.
    """
    from threadpoolctl import ThreadpoolController

    # The limit is the whole process's, so of two calls at once only the first may set it.
    if not _limiting.acquire(blocking=False):
        yield
        return
    with ExitStack() as stack:
        stack.callback(_limiting.release)
        blas = ThreadpoolController().select(user_api="blas")
        threads = min([threads, *(library["num_threads"] for library in blas.info())])
        stack.enter_context(blas.limit(limits=threads))
        if set_environment:
            for name in BLAS_VARIABLES:
                stack.callback(_restore, name, os.environ.get(name))
                os.environ[name] = str(threads)
        yield


class _SharedLimit:
    """Holds BLAS to one thread from when the first thread enters until the last has left."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._limit = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._limit.enter_context(blas_threads(1, set_environment=False))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limit.close()


_one_blas_thread = _SharedLimit()


def with_one_blas_thread(task: Callable[[], T]) -> T:
    """Return `task()`, with BLAS held to one thread. Several threads may call this at once."""
    with _one_blas_thread:
        return task()


def _restore(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


def in_order(tickets: Iterable[Ticket], collect: Callable[[Ticket], T], ahead: int) -> Iterator[T]:
    """Collect lazily submitted work in order, with at most `ahead` results waiting in memory."""
    pending: deque[Ticket] = deque()
    for ticket in tickets:
        pending.append(ticket)
        if len(pending) >= ahead:
            yield collect(pending.popleft())
    while pending:
        yield collect(pending.popleft())


def on_threads(tasks: Sequence[Callable[[], T]], threads: int) -> Iterator[T]:
    """Yield the results of `tasks` in order, running up to `threads` of them at once."""
    if threads == 1:
        yield from (task() for task in tasks)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        yield from in_order(map(pool.submit, tasks), Future.result, 2 * threads)


def in_processes(tasks: Sequence[Callable[[], T]], processes: int) -> Iterator[T]:
    """Yield the results of `tasks` in order, each run in one of some new processes.

    Threads would not do, because SciPy's LAPACK calls hold the interpreter's lock.
    """
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    context = multiprocessing.get_context("spawn")

    def kill() -> None:
        for child in multiprocessing.active_children():
            child.kill()

    with (
        on_interrupt(kill),
        blas_threads(1, set_environment=True),
        ProcessPoolExecutor(processes, context, _follow_parent) as pool,
    ):
        try:
            futures = [pool.submit(serialisation.run, serialisation.pack(x)) for x in tasks]
            for future in futures:
                yield future.result()
        except BaseException as error:
            kill()
            if isinstance(error, BrokenProcessPool):
                raise WorkerError(
                    "a worker process was killed, most likely for lack of memory. "
                    f"Try {option('jobs', 1)}."
                ) from error
            raise


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, even if it is killed."""
    import multiprocessing
    import signal

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(2)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
