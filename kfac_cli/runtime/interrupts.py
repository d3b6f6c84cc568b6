"""Ctrl-C and SIGTERM end the process, whatever it is doing.

An exception would not do: it waits for a solver to return, and is swallowed where it lands in a
destructor or a library's callback. So the signals keep their default action, which is immediate,
except while there is something to remove.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from kfac_cli.machine import OWN_PROCESS

SIGNALS = signal.SIGINT, signal.SIGTERM


def end_at_once() -> None:
    for number in SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def on_interrupt(clean: Callable[[], object]) -> Iterator[None]:
    """If a signal comes during the block, `clean` up, do what the outer blocks ask, and end."""
    own = OWN_PROCESS.get() and threading.current_thread() is threading.main_thread()
    outer = {
        n: signal.getsignal(n) for n in SIGNALS if own and signal.getsignal(n) != signal.SIG_IGN
    }

    def handle(number: int, frame: object) -> None:
        with suppress(Exception):
            clean()
        if getattr(before := outer[signal.Signals(number)], "__module__", "") == __name__:
            before(number, frame)  # type: ignore[operator, misc, arg-type]
        os._exit(128 + number)

    for number in outer:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, before in outer.items():
            signal.signal(number, before)
