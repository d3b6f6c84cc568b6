"""Sends tasks to a Dask cluster. Workers read the files themselves; only results come back."""

import logging
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from kfac_cli.errors import KfacError, WorkerError
from kfac_cli.runtime import serialisation
from kfac_cli.runtime.local import in_order
from kfac_cli.spelling import option
from kfac_cli.version import __version__

T = TypeVar("T")

CONNECT_SECONDS = 5
# How long a cluster may be without workers, as one that is still starting is.
IDLE_SECONDS = 30


def run(address: str, tasks: Sequence[Callable[[], T]], bulky: bool) -> Iterator[T]:
    """The tasks' results in order. If they are `bulky`, only a few are worked out ahead."""
    with _connect(address) as client:
        # Pickled here, because Dask would look inside tuples for tasks of its own.
        futures = (
            client.submit(
                _on_worker, serialisation.pack(task), __version__, pure=False, priority=-i
            )
            for i, task in enumerate(tasks)
        )
        try:
            ahead = 4 * max(2, sum(client.nthreads().values())) if bulky else len(tasks)
            yield from in_order(futures, lambda f: cast(T, _collect(client, f, address)), ahead)
        except KfacError:
            raise
        except Exception as error:
            raise WorkerError(
                f"the cluster at {address} failed ({type(error).__name__}: {error}). Check that "
                "the scheduler is up, and that it and the workers have kfac-cli and enough memory."
            ) from error


def _connect(address: str) -> Any:
    """Return a Dask client of the scheduler at `address`, or raise WorkerError."""
    try:
        import distributed
    except ImportError:
        raise WorkerError(
            f"{option('scheduler')} needs Dask. Install kfac-cli with the extra dask."
        ) from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except Exception as error:
        raise WorkerError(
            f"the scheduler at {address} is unreachable ({error}). Check {option('scheduler')}, "
            "which looks like tcp://HOST:8786, and that `dask scheduler` is running there."
        ) from error


def _collect(client: Any, future: Any, address: str) -> Any:
    """Wait for a result. Dask itself reruns the tasks of a worker that is lost."""
    last_seen = time.monotonic()
    while True:
        try:
            return future.result(timeout=1)
        except TimeoutError:
            if future.status == "error":
                raise
            if client.nthreads():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > IDLE_SECONDS:
                raise WorkerError(
                    f"the scheduler at {address} has had no workers for {IDLE_SECONDS} s. "
                    f"Start some with `dask worker {address}`."
                ) from None


def _on_worker(task: bytes, version: str) -> Any:
    """Run the serialised `task`, if this worker has the `version` of kfac-cli that sent it."""
    host = socket.gethostname()
    if version != __version__:
        raise WorkerError(f"the worker on {host} has kfac-cli {__version__}. Install {version}.")
    try:
        result = serialisation.run(task)
    except KfacError as error:
        raise _explained(error, host) from None
    return _explained(result, host) if isinstance(result, KfacError) else result


def _explained(error: KfacError, host: str) -> KfacError:
    if not isinstance(error.__cause__, FileNotFoundError | PermissionError | NotADirectoryError):
        return error
    return WorkerError(
        f"the worker on {host} cannot see the file. {error.text} Workers read the files "
        "themselves, so it must be on a shared file system, at the same path."
    )
