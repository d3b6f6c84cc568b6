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
from types import FrameType

# The signals that `end_at_once` has taken over. In a caller's process there are none.
_taken: list[signal.Signals] = []
# What the open `on_interrupt` blocks would have removed, from the outermost.
_cleaners: list[Callable[[], object]] = []


def end_at_once() -> None:
    """Give Ctrl-C and SIGTERM their default action, unless the parent has them ignored."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            _taken.append(number)


@contextmanager
def on_interrupt(clean: Callable[[], object]) -> Iterator[None]:
    """If a signal comes during the block, call `clean`, then the outer blocks' own, and end."""
    # Only the main thread may set a handler.
    if not _taken or threading.current_thread() is not threading.main_thread():
        yield
        return
    _cleaners.append(clean)
    _handle_with(_clean_up_and_end)
    try:
        yield
    finally:
        _cleaners.remove(clean)
        if not _cleaners:
            _handle_with(signal.SIG_DFL)


def _handle_with(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    for number in _taken:
        signal.signal(number, handler)


def _clean_up_and_end(number: int, frame: FrameType | None) -> None:
    for clean in reversed(_cleaners):
        with suppress(Exception):
            clean()
    os._exit(128 + number)
