"""What the rules share that find a layer standing still where it should have changed."""

from collections.abc import Callable, Sequence

from kfac_cli.commands.history.rule import Mark, Sign
from kfac_cli.commands.history.tracks import Interval, Track
from kfac_cli.commands.history.wording import changed_settings


def stretches(
    intervals: Sequence[Interval], holds: Callable[[Interval], bool]
) -> list[list[Interval]]:
    """Return the unbroken stretches of `intervals` for which `holds` is true."""
    found: list[list[Interval]] = []
    for interval in filter(holds, intervals):
        if not found or found[-1][-1].new is not interval.old:
            found.append([])
        found[-1].append(interval)
    return found


def standing_sign(track: Track, stretch: Sequence[Interval], evidence: str, advice: str) -> Sign:
    """Return the sign for a layer that stands still throughout `stretch`.

    Two checkpoints that show a layer standing still both have the fault, so it began before them.
    """
    old, new = stretch[0]
    return Sign(
        evidence,
        " ".join([advice, *changed_settings(old, new)]),
        gravity=1 if track.is_matrix else 0,
        at=new.at,
        after=old.at - 1,
        track=track,
        marks=[Mark(track, interval.new.at) for interval in stretch],
    )
