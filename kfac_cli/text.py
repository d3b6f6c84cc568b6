"""Small pieces of wording shared by messages and tables."""

import difflib
import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"0*([0-9]+)")
# The second # of a command that a CI runner obeys in the middle of a line.
RUNNER_COMMAND = re.compile(r"(?<=#)#(?=(vso)?\[)")


def plain(text: str) -> str:
    """`text` with its control characters spelt out, so that a name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def log_safe(line: str) -> str:
    """Return `line` with one character spelt out wherever a CI runner would see a command.

    GitHub Actions obeys a line that begins with `::`, also after spaces, and `##[` anywhere in
    one. Azure Pipelines obeys `##vso[`.
    """
    line = re.sub(r"^(\s*):(?=:)", r"\1\\x3a", line)
    return RUNNER_COMMAND.sub(r"\\x23", line)


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts `l2` before `l10`."""
    return _NUMBER.sub(_by_length, name), name


def _by_length(number: re.Match[str]) -> str:
    return f"\0{len(number[1]):04}{number[1]}"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    words = [str(item) for item in items]
    if len(words) <= limit + 1:
        return ", ".join(words)
    return f"{', '.join(words[:limit])} and {len(words) - limit} more"


def nearest(word: str, known: Iterable[str], limit: int = 3) -> str:
    """A sentence that offers the closest of `known`, or nothing when none is close."""
    close = difflib.get_close_matches(word, list(known), n=limit, cutoff=0.5)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def dims(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def byte_size(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} bytes"


def join(*parts: str) -> str:
    """A path inside a source, from parts that may be empty."""
    return "/".join(part for part in parts if part)


def stem(path: str) -> str:
    """`path` less its extension. The `.A` of `conv1.A` and the `.0` of `layer.0` are not one."""
    return re.sub(r"(?<=[^/])\.(pth\.tar|[a-z][a-z0-9]+)$", "", path, flags=re.I)
