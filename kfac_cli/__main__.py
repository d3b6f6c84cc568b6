"""The `kfac` process."""

import gc
import os
import sys

from kfac_cli.runtime.interrupts import end_at_once


def main() -> None:
    """Set up the process, run the command in `sys.argv`, and exit with its code."""
    # Collecting while modules load, and again at exit, is a quarter of a short run.
    gc.set_threshold(200_000, 100)
    # Freeing one large block teaches glibc to keep smaller ones. Otherwise it hands each block of
    # a stream back to the kernel, and faulting in the next costs more than the arithmetic.
    bytes(31 * 2**20)
    # OpenBLAS's idle threads spin for a tenth of a second, on cores that other work needs. This
    # makes it 2**20 cycles, which still bridges the gaps in an iteration.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    end_at_once()
    # An interrupt leaves semaphores behind, which multiprocessing removes, but with a warning.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    # With no standard error, print() would send its lines to standard output.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        print("error: cannot write the report: standard output is closed.", file=sys.stderr)
        sys.exit(2)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    from kfac_cli.cli.app import run

    code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)


if __name__ == "__main__":
    main()
