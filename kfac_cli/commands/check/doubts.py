"""Notes on states that look wrong, where one file cannot prove it and so no rule fires."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from kfac_cli.commands.check.invariants.structure import wrong_shape
from kfac_cli.commands.check.invariants.traces import is_trace_too_large
from kfac_cli.commands.check.parameters import optimiser_of
from kfac_cli.commands.check.subjects import ParameterCase
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.report.remarks import Message
from kfac_cli.sources.layouts.models import RANK
from kfac_cli.text import dims, some


def on_doubts(snapshots: Sequence[Snapshot], cases: Sequence[ParameterCase]) -> Iterator[Message]:
    """Yield at most one note of each kind for each source."""
    by_source: defaultdict[str, list[ParameterCase]] = defaultdict(list)
    for case in cases:
        by_source[case.source].append(case)
    for snapshot in snapshots:
        own = by_source[snapshot.source]
        if misfits := _misfits(snapshot, own):
            yield Message(
                "note",
                f"{snapshot.source}: no saved weight fits the state {some(misfits, 3)}. It may be "
                "one rank's share, or belong outside the model. If a weight was resized, the run "
                "cannot resume from it.",
            )
        outgrown = [x.model_name or x.name for x in own if _has_unproven_trace(x)]
        if outgrown:
            yield Message(
                "note",
                f"{snapshot.source}: the factors of {some(outgrown, 3)} are far larger than the "
                "second moment. That is healthy only in a parameter that has had few gradients, "
                "and this optimiser does not count them for each.",
            )


def _misfits(snapshot: Snapshot, cases: Sequence[ParameterCase]) -> list[str]:
    """Return the name and shape of each state for which no weight of its size is left."""
    if not snapshot.weights or snapshot.address.name:
        return []
    sizes = Counter(weight.array.size for weight in snapshot.weights.values())
    # Each weight has one state in an optimiser, and may have another in the next.
    left: defaultdict[str, Counter[int]] = defaultdict(sizes.copy)
    misfits = []
    for case in cases:
        if not case.moments.like_weight or wrong_shape(case):
            continue
        array = case.moments.like_weight[0].array
        if case.layer.weight:
            fits = case.layer.weight.array.size == array.size
        else:
            free = left[optimiser_of(case.layer)]
            free[array.size] -= 1
            fits = free[array.size] >= 0
        # A rank's file is meant to hold shares.
        if not (fits or RANK.search(case.name)):
            misfits.append(f"{case.name} ({dims(array.shape)})")
    return misfits


def _has_unproven_trace(case: ParameterCase) -> bool:
    """Return whether `moment_unlike_trace` would fire, were the counter the parameter's own."""
    return case.layer.schedule.shared_by > 1 and is_trace_too_large(case)
