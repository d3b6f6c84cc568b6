"""The rule `restarted`."""

from collections.abc import Iterator

from kfac_cli.commands.history.counters import Count, counts_by_place, highest
from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.rules.rule import Need


class Restarted(HistoryRule):
    """The optimiser lost its state while the run went on.

    It fires when the optimiser's step counter falls. It also fires when a counter that had kept
    step with the run shows no more than the steps since the last checkpoint, or when it does not
    move at all while the weights do.

    Why it matters: The moments and factors begin again from nothing, at the full learning rate and
    with no warm-up. The loss often spikes, and the run is not the one that was planned.

    Example: The counter reads 400 at step 400, and 100 at step 500.

    What to do: Load the optimiser's and the preconditioner's state dicts with the model's.
    """

    name = "restarted"
    order = 10
    severity = "error"
    needs = frozenset({Need.COUNTERS})
    remedy = "Load the optimiser's and the preconditioner's state dicts with the model's."

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        stuck_before = False
        for at, counts in counts_by_place(subject.run).items():
            movement = subject.movements.get(at)
            is_stuck = movement is not None and not movement.stands_still and _is_stuck(counts)
            if sign := _restart(at, counts):
                yield sign
            elif is_stuck and not stuck_before:
                yield _stuck(at, counts)
            stuck_before = is_stuck


def _restart(at: int, counts: list[Count]) -> Sign | None:
    """Return the sign for one checkpoint, if the `counts` of its layers fell or began anew."""
    fallen = [count for count in counts if count.after < count.before]
    if not fallen and not _began_anew(highest(counts)):
        return None
    shown = fallen[0] if fallen else highest(counts)
    # A weight and its bias are one layer. More than that is the whole optimiser.
    is_one_layer = 0 < len(fallen) <= 2 and len(fallen) < len(counts)
    return Sign(
        f"the optimiser's counter went from {shown.before} to {shown.after} while the run went "
        f"on from step {shown.interval.old.step}",
        "Its state was lost in a resume.",
        at=at,
        after=at - 1,
        track=shown.track if is_one_layer else None,
        marks=[Mark(count.track, at) for count in fallen or counts],
    )


def _began_anew(count: Count) -> bool:
    """Return whether a counter that kept step has lost its past, and yet passed its old value."""
    old, new = count.interval
    span = new.step - old.step
    kept_step = abs(count.before - old.step) <= 1
    # Mixed precision skips a few steps, but not a fifth of them.
    return kept_step and count.before < count.after <= span and count.before > span / 5


def _is_stuck(counts: list[Count]) -> bool:
    """Return whether no counter has moved, in an interval of more steps than SOAP leaves out."""
    old, new = counts[0].interval
    # An unknown optimiser may save a `step` that it never uses.
    is_used = any(count.after or count.track.layer.library for count in counts)
    stands = all(count.after == count.before for count in counts)
    return new.step - old.step > 1 and is_used and stands


def _stuck(at: int, counts: list[Count]) -> Sign:
    count = highest(counts)
    old, new = count.interval
    cause = "Its state is made anew as it goes, or is not the one that is saved."
    if count.kept_step:
        cause = "Its state was lost in a resume, or an older one was loaded."
    return Sign(
        f"the optimiser's counter is {count.after} at steps {old.step} and {new.step}, while the "
        "weights moved",
        cause,
        at=at,
        after=at - 1 if count.kept_step else at - 2,
        marks=[Mark(count.track, at) for count in counts],
    )
