"""Tells the experts of a mixture by their names, such as `mlp.experts.3.up_proj`."""

import re

EXPERT_NUMBER = re.compile(r"(experts?[/._]?(?:mlps?[/._])?)\d+", re.I)


def expert_family(name: str | None) -> str | None:
    """Return what `name` shares with the same part of the other experts, or None if it is none's.

    That is `mlp.experts.*.up_proj` for `mlp.experts.3.up_proj`.
    """
    family, found = EXPERT_NUMBER.subn(r"\1*", name or "")
    return family if found else None
