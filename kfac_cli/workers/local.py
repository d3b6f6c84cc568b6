"""Threads and processes on this machine, and the number of threads that BLAS may use."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from kfac_cli.errors import WorkerError

T = TypeVar("T")
Ticket = TypeVar("Ticket")

BLAS_VARIABLES = "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"


@contextmanager
def blas_threads(threads: int) -> Iterator[None]:
    """Hold BLAS to `threads`: the libraries loaded now, those loaded later, and new processes'."""
    from threadpoolctl import threadpool_limits

    before = {name: os.environ.get(name, "") for name in BLAS_VARIABLES}
    # A lower limit that the user has set stands.
    threads = min([threads, *(int(v) for v in before.values() if v.isdecimal() and int(v))])
    os.environ.update(dict.fromkeys(BLAS_VARIABLES, str(threads)))
    try:
        with threadpool_limits(threads, user_api="blas"):
            yield
    finally:
        for name, value in before.items():
            if value:
                os.environ[name] = value
            else:
                del os.environ[name]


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
    if threads == 1:
        yield from (task() for task in tasks)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        yield from in_order(map(pool.submit, tasks), Future.result, 2 * threads)


def in_processes(tasks: Sequence[Callable[[], T]], processes: int) -> Iterator[T]:
    """Processes, because SciPy's LAPACK calls hold the interpreter's lock."""
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    context = multiprocessing.get_context("spawn")
    with blas_threads(1), ProcessPoolExecutor(processes, context, _follow_parent) as pool:
        try:
            for future in [pool.submit(task) for task in tasks]:
                yield future.result()
        except BaseException as error:
            for child in multiprocessing.active_children():
                child.kill()
            if isinstance(error, BrokenProcessPool):
                raise WorkerError(
                    "a worker process was killed, most likely for lack of memory. Try --jobs 1."
                ) from error
            raise


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, even if it is killed."""
    import multiprocessing
    import signal
    import threading

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(2)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
