"""What the rules share that find a layer standing still where it should have changed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kfac_cli.commands.history.rule import Mark, RunCase, Sign
from kfac_cli.commands.history.tracks import Interval, Track
from kfac_cli.commands.history.wording import changed_settings

# A weight that turns less than this in an interval has only been scaled, with float32's rounding.
IDLE = 1e-5
# One that turns more than this is being trained.
TURNING = 1e-3
# A first moment under this has sunk to where rounding holds it.
SUNK = 1e-30
# A live moment keeps its size, so it does not fall to this share and meet its decay by chance.
FADED = 0.1
# Some thousand roundings of float32, which is as many steps as a moment lasts.
FADING_ERROR = 1e-4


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


def unless_passing(sign: Sign, stretch: Sequence[Interval], intervals: Sequence[Interval]) -> Sign:
    """Return `sign`, as a warning if its layer is an expert or moves again after `stretch`."""
    if sign.track and sign.track.is_expert:
        return replace(sign, severity="warning", remedy="An expert may get no token for long.")
    if stretch[-1] is not intervals[-1] and stretch[-1].new.at < intervals[-1].new.at:
        step = next(x.new.step for x in intervals if x.new.at > stretch[-1].new.at)
        return replace(sign, severity="warning", remedy=f"It moves again by step {step}.")
    return sign


def idle_weights(case: RunCase) -> Iterator[tuple[Track, list[Interval], list[Interval]]]:
    """Yield each matrix with no factors that stops turning while others go on.

    With it come the last stretch in which it is idle, and all its intervals. An idle weight may
    still decay.
    """
    turning = {point.at for point in case.run.points if (point.weight_change or 0) > TURNING}
    for track, intervals in case.intervals.items():
        if not track.is_matrix or any(point.axes for point in track.points):
            continue
        began = next((x.new.at for x in intervals if (x.new.weight_change or 0) > TURNING), None)
        watched = [x for x in intervals if began is not None and x.new.at > began]
        watched = [x for x in watched if x.new.at in turning and not case.is_ruined(x.new.at)]
        if idle := stretches(watched, _is_idle):
            yield track, idle[-1], watched


def fading_momenta(case: RunCase) -> Iterator[tuple[Track, list[Interval], list[Interval]]]:
    """Yield each matrix with no factors whose first moment only decays, while others' live.

    With it come the last stretch in which it does, and all its intervals. Its weight may move for
    long after that: Adam's for a hundred steps, and Lion's for as long as the moment has a sign.
    """
    living = {x.new.at for own in case.intervals.values() for x in own if momentum_lives(x)}
    for track, intervals in case.intervals.items():
        if not track.is_matrix or any(point.axes for point in track.points):
            continue
        watched = [x for x in intervals if x.new.at in living and not case.is_ruined(x.new.at)]
        if fading := stretches(watched, only_fades):
            yield track, fading[-1], watched


def only_fades(interval: Interval) -> bool:
    """Return whether the first moment is what one of the saved decays leaves of it."""
    old, new = interval
    before = old.state.first_norm if old.state else None
    after = new.state.first_norm if new.state else None
    if not before or after is None or before < SUNK:
        return False
    steps = new.step - old.step
    if old.counter is not None and new.counter is not None:
        steps = new.counter - old.counter
    # Lion's moment decays by its second beta.
    for setting in ("beta1", "momentum", "beta2"):
        decay = new.layer.settings.get(setting, 0.0)
        if not 0 < decay < 1 or steps < 1:
            continue
        share = decay**steps
        if max(after, before * share) < SUNK:
            return True
        if share < FADED and math.isclose(after, before * share, rel_tol=FADING_ERROR):
            return True
    return False


def _is_idle(interval: Interval) -> bool:
    weight = interval.new.weight
    return weight is not None and weight.change is not None and weight.change < IDLE


def is_frozen(interval: Interval) -> bool:
    """Return whether the optimiser passes an idle weight over, rather than giving it zeros."""
    old, new = interval
    is_counted = new.counter != old.counter and new.layer.schedule.shared_by == 1
    return new.weight_moved is False and not is_counted


def idle_sign(track: Track, stretch: Sequence[Interval], evidence: str, advice: str) -> Sign:
    """Return the sign for a weight that gets only zeros, dated from where its gradient went.

    Momentum moves a weight for many steps after that.
    """
    sign = standing_sign(track, stretch, evidence, advice)
    by_start = {interval.old.at: interval for interval in track.intervals()}
    after = sign.after
    while after in by_start and _only_coasts(by_start[after]):
        after -= 1
    return replace(sign, after=after)


def _only_coasts(interval: Interval) -> bool:
    """Return whether the layer had no gradient, by its momentum or else by its weight."""
    lives = momentum_lives(interval)
    if lives is not None:
        return not lives
    before, now = interval.old.weight_change, interval.new.weight_change
    return bool(before and now is not None and now < before / 4)


def momentum_lives(interval: Interval) -> bool | None:
    """Return whether the first moment is above what its decay leaves, so that gradients came.

    Return None if it or its decay is not saved.
    """
    old, new = interval
    before = old.state.first_norm if old.state else None
    after = new.state.first_norm if new.state else None
    beta = new.layer.settings.get("beta1", new.layer.settings.get("momentum"))
    if before is None or after is None or beta is None:
        return None
    return bool(after > SUNK and after > 1.5 * before * beta ** (new.step - old.step))
