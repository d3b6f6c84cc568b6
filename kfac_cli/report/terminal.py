"""Styled lines for people. Nothing is cropped, and no text is read as markup."""

import os
import textwrap
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from kfac_cli.text import dims, log_safe, plain

RED = "non-finite", "indefinite", "different", "shape", "missing", "extra", "error"
YELLOW = "singular", "near-singular", "warning"
STYLES = dict.fromkeys(RED, "bold red") | dict.fromkeys(YELLOW, "yellow")
# A pipe has no edge, and one line a row is what grep wants.
UNLIMITED = 100_000


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich's own handler exits 1, which a script would read as a failed gate.
        raise BrokenPipeError


class Page:
    def __init__(self, stream: TextIO) -> None:
        terminal = stream.isatty()
        self.bounded = terminal or os.environ.get("COLUMNS", "").isdecimal()
        self.console = _Console(
            file=stream,
            force_terminal=terminal,
            width=None if self.bounded else UNLIMITED,
            markup=False,
            emoji=False,
            highlight=False,
        )
        self.width = max(20, self.console.width)
        self.unicode = self.console.encoding.startswith("utf")

    def line(self, *parts: str | tuple[str, str]) -> None:
        """One line from plain or (text, style) parts. A terminal wraps it if it must."""
        styled = (plain(p) if isinstance(p, str) else (plain(p[0]), p[1]) for p in parts)
        self.styled(Text.assemble(*styled))

    def styled(self, *lines: Text) -> None:
        """Print `lines`. Wrapping can bring any word of a name to the start of one."""
        shown = []
        for line in lines:
            line.rstrip()
            safe = log_safe(line.plain)
            shown.append(line if safe == line.plain else Text(safe))
        self.console.print(Text("\n").join(shown), soft_wrap=True)

    def paragraph(self, text: str, style: str = "", indent: str = "", hang: str = "") -> None:
        """Text wrapped between words."""
        lines = textwrap.wrap(
            plain(text),
            self.width,
            initial_indent=indent,
            subsequent_indent=indent + hang,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in lines:
            self.line((line, style))


def show(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value + 0.0:.4g}"
    return dims(value) if isinstance(value, list) else log_safe(plain(str(value)))
