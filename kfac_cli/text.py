"""Small pieces of wording shared by messages and tables."""

import difflib
import re
from collections.abc import Iterable, Sequence

# A run of digits, whose group leaves out the leading zeros.
_NUMBER = re.compile(r"0*([0-9]+)")
# The second # of a command that a CI runner obeys in the middle of a line.
RUNNER_COMMAND = re.compile(r"(?<=#)#(?=(vso)?\[)")
# A word is offered as a correction if about half of its characters match.
_LEAST_SIMILARITY = 0.5
_BYTE_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}


def plain(text: str) -> str:
    """Return `text` with control characters spelt out, so that a name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(_printable(character) for character in text)


def _printable(character: str) -> str:
    """Return `character` itself if it is printable, and otherwise its escape sequence."""
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode("ascii")


def log_safe(line: str) -> str:
    """Return `line` with one character spelt out wherever a CI runner would see a command.

    GitHub Actions obeys a line that begins with `::`, also after spaces, and `##[` anywhere in
    one. Azure Pipelines obeys `##vso[`.
    """
    line = re.sub(r"^(\s*):(?=:)", r"\1\\x3a", line)
    return RUNNER_COMMAND.sub(r"\\x23", line)


def natural(name: str) -> tuple[str, str]:
    """Return a sort key that orders the numbers in names by value, so `l2` comes before `l10`."""
    return _NUMBER.sub(_sortable_number, name), name


def _sortable_number(number: re.Match[str]) -> str:
    """Return the digits after their count, and after a character that sorts before any other."""
    digits = number[1]
    return f"\0{len(digits):04}{digits}"


def count(number: int, noun: str, plural: str = "") -> str:
    """Return "1 layer" or "2 layers". Give `plural` where it is not `noun` with an s."""
    if number == 1:
        return f"{number} {noun}"
    return f"{number} {plural or noun + 's'}"


def some(items: Iterable[object], limit: int = 5) -> str:
    """Return the first `limit` items and a count of the rest, as in "a, b and 3 more".

    A single further item is named too, as that takes no more room than counting it.
    """
    words = [str(item) for item in items]
    if len(words) <= limit + 1:
        return ", ".join(words)
    return f"{', '.join(words[:limit])} and {len(words) - limit} more"


def nearest(word: str, known: Iterable[str], limit: int = 3) -> str:
    """Return " Did you mean a or b?" for those of `known` that are near `word`, if any are."""
    close = difflib.get_close_matches(word, list(known), n=limit, cutoff=_LEAST_SIMILARITY)
    if not close:
        return ""
    return f" Did you mean {' or '.join(close)}?"


def dims(shape: Sequence[int]) -> str:
    """Return a shape as "3x4", or as "scalar" if it has no axes."""
    return "x".join(str(length) for length in shape) or "scalar"


def byte_size(size: float) -> str:
    """Return a number of bytes in the largest unit that it fills, as in "1.5 GiB"."""
    for unit, unit_size in _BYTE_UNITS.items():
        if size >= unit_size:
            return f"{size / unit_size:,.1f} {unit}"
    return f"{size:.0f} bytes"


def join(*parts: str) -> str:
    """Return a path inside a source: those of `parts` that are not empty, joined by slashes."""
    return "/".join(part for part in parts if part)


def stem(path: str) -> str:
    """Return `path` less its extension. The ends of `conv1.A` and `layer.0` are no extensions."""
    return re.sub(r"(?<=[^/])\.(pth\.tar|[a-z][a-z0-9]+)$", "", path, flags=re.I)
