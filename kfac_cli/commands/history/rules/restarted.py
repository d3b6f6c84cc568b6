"""The rule `restarted`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.commands.history.tracks import Interval, Track
from kfac_cli.rules.rule import Need


class Counted(NamedTuple):
    """A layer's counter at two neighbouring checkpoints."""

    track: Track
    interval: Interval
    before: int
    after: int


class Restarted(HistoryRule):
    """The optimiser lost its state while the run went on.

    It fires when the optimiser's step counter falls. It also fires when a counter that had kept
    step with the run shows no more than the steps since the last checkpoint.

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
        by_place: defaultdict[int, list[Counted]] = defaultdict(list)
        for track in subject.run.tracks:
            for interval in track.intervals():
                before, after = interval.old.counter, interval.new.counter
                if before is not None and after is not None:
                    by_place[interval.new.at].append(Counted(track, interval, before, after))
        for at, layers in sorted(by_place.items()):
            if sign := _restart(at, layers):
                yield sign


def _restart(at: int, layers: Sequence[Counted]) -> Sign | None:
    """Return the sign for one checkpoint, if the counters of its `layers` show a restart."""
    fallen = [layer for layer in layers if layer.after < layer.before]
    # A frozen layer's counter stands still, so only the run's highest can be said to lag.
    highest = max(layers, key=lambda layer: (layer.after, layer.before))
    if not fallen and not _began_anew(highest):
        return None
    shown = fallen[0] if fallen else highest
    # A weight and its bias are one layer. More than that is the whole optimiser.
    is_one_layer = 0 < len(fallen) <= 2 and len(fallen) < len(layers)
    return Sign(
        f"the optimiser's counter went from {shown.before} to {shown.after} while the run went "
        f"on from step {shown.interval.old.step}",
        "Its state was lost in a resume.",
        at=at,
        after=at - 1,
        track=shown.track if is_one_layer else None,
        marks=[Mark(layer.track, at) for layer in fallen or layers],
    )


def _began_anew(layer: Counted) -> bool:
    """Return whether a counter that kept step has lost its past, and yet passed its old value."""
    old, new = layer.interval
    span = new.step - old.step
    kept_step = abs(layer.before - old.step) <= 1
    # Mixed precision skips a few steps, but not a fifth of them.
    return kept_step and layer.before < layer.after <= span and layer.before > span / 5
