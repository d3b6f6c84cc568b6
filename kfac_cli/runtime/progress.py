"""A progress bar on standard error, for work that is slow and a terminal that is watching."""

import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

DELAY_SECONDS = 0.5
_showing = threading.Lock()


def track(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Yield `items`, counting them on a bar. Of nested calls, only the outermost draws."""
    if not sys.stderr.isatty() or not _showing.acquire(blocking=False):
        yield from items
        return
    done = 0
    finished = threading.Event()

    def draw() -> None:
        if finished.wait(DELAY_SECONDS):
            return
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            bar.console.show_cursor()  # an interrupt ends the process with no time to bring it back
            task = bar.add_task(label, total=total if total > 1 else None)
            while not finished.wait(0.1):
                bar.update(task, completed=done)

    painter = threading.Thread(target=draw, daemon=True)
    painter.start()
    try:
        for item in items:
            done += 1
            yield item
    finally:
        finished.set()
        painter.join()
        _showing.release()
