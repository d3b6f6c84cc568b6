"""The `kfac` process."""

import gc
import signal
import sys


def main() -> None:
    # Collecting while modules load, and again at exit, is a quarter of a short run.
    gc.set_threshold(200_000)
    # Freeing one large block teaches glibc to keep smaller ones. Otherwise it hands each block of
    # a stream back to the kernel, and faulting in the next costs more than the arithmetic.
    bytes(31 * 2**20)
    # As an exception, so that unfinished files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    from kfac_cli.cli.app import run

    code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)


if __name__ == "__main__":
    main()
