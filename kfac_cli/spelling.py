"""Options inside messages. A message marks them, and its reader's side spells them.

So one sentence says `--max-condition 10` in a shell, and `max_condition=10` in Python.
"""

import re
from collections.abc import Callable, Mapping

Spelling = Callable[[str], str]

# Unicode keeps these three code points for a program's own use, so no real name holds them.
MARK = re.compile("\ufdd0(\\w+)\ufdd1(.*?)\ufdd1(.*?)\ufdd2", re.S)


def option(name: str, value: object = None) -> str:
    """The mark for the option whose keyword is `name`, set to `value` if one is given."""
    word = f"{value:g}" if isinstance(value, float) else "" if value is None else str(value)
    literal = repr(word) if isinstance(value, str) else word
    return f"\ufdd0{name}\ufdd1{'' if value is True else word}\ufdd1{literal}\ufdd2"


def as_flags(text: str, dashes: str = "--") -> str:
    """With no `dashes`, the flags are the keys of a config file."""

    def flag(mark: re.Match[str]) -> str:
        name = "-o" if mark[1] == "output" else dashes + mark[1].replace("_", "-")
        return f"{name} {mark[2]}".rstrip()

    return MARK.sub(flag, text)


def as_keywords(text: str, instead: Mapping[str, str] = {}) -> str:
    """`instead` has the keywords, or else the phrases, that one function uses for some options."""

    def keyword(mark: re.Match[str]) -> str:
        name = instead.get(mark[1], mark[1])
        return name if " " in name else f"{name}={mark[3]}" if mark[3] else f"`{name}`"

    return MARK.sub(keyword, text)
