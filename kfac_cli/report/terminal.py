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
# On a narrower terminal, lines are left to run over its edge.
LEAST_WIDTH = 20

# A piece of text and its style, in Rich's words.
StyledText = tuple[str, str]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise BrokenPipeError, for the caller to handle."""
        # Rich's own handler exits 1, which a script would read as a failed gate.
        raise BrokenPipeError


class Page:
    """A stream to write lines to. It has styles if it is a terminal, and a `width` to fit."""

    def __init__(self, stream: TextIO) -> None:
        terminal = stream.isatty()
        bounded = terminal or os.environ.get("COLUMNS", "").isdecimal()
        self.console = _Console(
            file=stream,
            force_terminal=terminal,
            width=None if bounded else UNLIMITED,
            markup=False,
            emoji=False,
            highlight=False,
        )
        self.width = max(LEAST_WIDTH, self.console.width)
        self.unicode = self.console.encoding.startswith("utf")

    def line(self, *parts: str | StyledText) -> None:
        """Write `parts` as one line, with control characters spelt out. A terminal may wrap it."""
        line = Text()
        for part in parts:
            text, style = (part, "") if isinstance(part, str) else part
            line.append(plain(text), style)
        self.styled(line)

    def styled(self, *lines: Text) -> None:
        """Write `lines`, with whatever a CI runner would obey spelt out."""
        # Each line is checked whole, since wrapping can bring any word of a name to its start.
        shown = []
        for line in lines:
            line.rstrip()
            safe = log_safe(line.plain)
            shown.append(line if safe == line.plain else Text(safe))
        self.console.print(Text("\n").join(shown), soft_wrap=True)

    def paragraph(self, text: str, style: str = "", indent: str = "", hang: str = "") -> None:
        """Write `text` wrapped between words. Lines after the first add `hang` to the `indent`."""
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
    """Return a cell's text: a float to four digits, a list as a shape, and None as a dash."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:z.4g}"  # z drops the sign of a negative zero
    if isinstance(value, list):
        return dims(value)
    return log_safe(plain(str(value)))
