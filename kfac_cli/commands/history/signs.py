"""What the rules of `history` find, and what they share."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from kfac_cli.commands.history.run import Point, Track
from kfac_cli.report.content import Severity


class Sign(NamedTuple):
    """A fault that shows at the checkpoint `at`, and began after the checkpoint `after`."""

    rule: str
    severity: Severity
    at: int
    after: int
    track: Track | None  # None where the files point to no one layer
    evidence: str
    advice: str
    # Of the signs at one checkpoint, the lowest is the likeliest cause.
    order: tuple[float, ...] = ()
    # Where else it shows, as pairs of a track and a checkpoint.
    marks: tuple[tuple[Track | None, int], ...] = ()


def intervals(track: Track, restarts: set[int]) -> Iterator[tuple[Point, Point]]:
    """Its points at neighbouring checkpoints, unless the optimiser was restarted between them."""
    pairs = pairwise(track.points)
    return ((old, new) for old, new in pairs if new.at == old.at + 1 and new.at not in restarts)


def changed_settings(old: Point, new: Point) -> str:
    """A sentence on each recorded setting that differs. They are evidence, and no fault."""
    words = {"lr": "learning rate", "precondition_frequency": "refresh period"}
    return "".join(
        f" Its {words.get(key, key.replace('_', ' '))} {'rose' if value > was else 'fell'} "
        f"from {was:.3g} to {value:.3g}."
        for key, value in new.settings.items()
        if f"{(was := old.settings.get(key, value)):.3g}" != f"{value:.3g}"
    )


def times(factor: float) -> str:
    return f"{factor:.0f}x" if 10 <= factor < 1e4 else f"{factor:.2g}x"
