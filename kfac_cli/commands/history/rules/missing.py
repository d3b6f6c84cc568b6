"""The rule `missing`."""

from collections import defaultdict
from collections.abc import Iterator

from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.commands.history.tracks import Interval, Track
from kfac_cli.rules.rule import Need
from kfac_cli.text import some


class Missing(HistoryRule):
    """A weight moves, and its optimiser has no state for it.

    It fires when a weight has changed since the checkpoint before, and the optimiser lists it with
    no state while others of its group have one. A weight that does not move is frozen, and needs
    none.

    Why it matters: A resume starts those parameters' moments from nothing, with no warning.

    Example: Muon shares the matrices out among two ranks, and only rank 0 saves. All four matrices
    train, and two have no momentum in the file.

    What to do: Gather every rank's state before saving, or save a file for each rank.
    """

    name = "missing"
    order = 37
    severity = "error"
    needs = frozenset({Need.WEIGHTS})
    remedy = "Gather every rank's state before saving, or save a file for each rank."

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        # Some optimisers keep state for matrices alone, so a bias's peers are other biases.
        with_state = {
            (point.at, point.layer.group, track.is_matrix)
            for track in subject.run.tracks
            for point in track.points
            if point.state is not None and point.layer.group
        }
        lacking: defaultdict[int, dict[Track, Interval]] = defaultdict(dict)
        for track in subject.run.tracks:
            for interval in track.intervals():
                new = interval.new
                has_peers = (new.at, new.layer.group, track.is_matrix) in with_state
                if new.weight_moved and new.state is None and has_peers:
                    lacking[new.at][track] = interval
        if not lacking:
            return
        at = min(lacking)
        tracks = list(lacking[at])
        # If the older checkpoint lacks that state too, and the weight was not new, it is no better.
        was_lacking = any(x.old.state is None and x.old.step > 0 for x in lacking[at].values())
        evidence = "its weight moves, and the optimiser has no state for it"
        if len(tracks) > 1:
            others = some((track.title for track in tracks[1:]), 3)
            evidence += f", nor for {len(tracks) - 1} more ({others})"
        yield Sign(
            evidence,
            "Another rank may hold it.",
            at=at,
            after=at - 2 if was_lacking else at - 1,
            track=tracks[0],
            marks=[Mark(track, place) for place, own in lacking.items() for track in own],
        )
