"""The rule `missing`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.commands.history.run import Run
from kfac_cli.commands.history.tracks import Interval, Point, Track
from kfac_cli.rules.rule import Need
from kfac_cli.text import some


class Missing(HistoryRule):
    """A weight moves, and its optimiser has no state for it.

    It fires when a weight has changed since the checkpoint before, and the optimiser lists it with
    no state while others of its group have one. A weight that does not move is frozen, and needs
    none. It also fires when a checkpoint lacks a weight that the one before had, and its optimiser
    still has as many states. In a run of weights alone it fires unless they stay away for good.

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
        yield from _lost_weights(subject.run)
        yield from _partial_models(subject.run)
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


def _lost_weights(run: Run) -> Iterator[Sign]:
    """Yield a sign where trained weights go from the model, and not from its optimiser.

    A layer that is removed on purpose takes its state along, and one that is renamed is replaced.
    """
    states: Counter[int] = Counter()
    weights: Counter[int] = Counter()
    trained: defaultdict[int, list[Track]] = defaultdict(list)
    saved: set[tuple[Track, int]] = set()
    for track in run.tracks:
        for point in track.points:
            if point.state:
                states[point.at] += 1
            if point.weight:
                weights[point.at] += 1
                saved.add((track, point.at))
            if point.state and point.weight:
                trained[point.at].append(track)
    for at in range(1, len(run.checkpoints)):
        if states[at] < states[at - 1] or not 0 < weights[at] < weights[at - 1]:
            continue
        if lost := [track for track in trained[at - 1] if (track, at) not in saved]:
            titles = some((track.title for track in lost), 3)
            yield Sign(
                f"the model lacks {titles}, and the optimiser has as many states as before",
                "The model was saved only in part.",
                "Go back to the last good checkpoint.",
                at=at,
                after=at - 1,
            )


def _partial_models(run: Run) -> Iterator[Sign]:
    """Yield a sign where a run of weights alone lacks some that were training a checkpoint before.

    No optimiser says whether they were removed on purpose. That is taken to be so only where the
    next checkpoint goes on without them.
    """
    if any(track.has_state for track in run.tracks):
        return
    saved: list[dict[Track, Point]] = [{} for _ in run.checkpoints]
    for track in run.tracks:
        for point in track.points:
            if point.weight:
                saved[point.at][track] = point
    for at in range(1, len(saved)):
        before, now = saved[at - 1], saved[at]
        if not now or not now.keys() < before.keys():
            continue
        # Some formats keep only one of two weights that are tied.
        kept = {before[track].weight_norm for track in now}
        lost = [
            track
            for track, point in before.items()
            if point.weight_norm not in kept and point.weight_moved is not False
        ]
        if lost and (at + 1 == len(saved) or any(track in saved[at + 1] for track in lost)):
            yield Sign(
                f"the model lacks {some((track.title for track in lost), 3)}",
                "It was saved only in part, unless those were removed on purpose.",
                "Go back to the last good checkpoint.",
                at=at,
                after=at - 1,
            )
