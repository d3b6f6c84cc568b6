"""The rule `non-finite`."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.commands.history.stats import BadArray
from kfac_cli.commands.history.tracks import Track
from kfac_cli.commands.history.wording import changed_settings
from kfac_cli.refusals import describe_bad_values
from kfac_cli.text import count, some


class NonFinite(HistoryRule):
    """NaN or Inf appears in a checkpoint.

    It fires at the first checkpoint that holds one. A layer is named only if no other has it yet.

    Why it matters: Such a value spreads to every layer within a step or two, and the run does not
    come back.

    Example: At step 300 only `fc2`'s factor holds Inf, and at step 400 every array is NaN. The
    finding names `fc2` at step 300.

    What to do: Resume from the last good checkpoint. Look for an overflow of float16 or of the loss
    scale, or for a blow-up between two checkpoints.
    """

    name = "non-finite"
    order = 30
    severity = "error"

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        checkpoints = subject.run.checkpoints
        places = range(len(checkpoints))
        for is_sick, stretch in groupby(places, lambda at: bool(checkpoints[at].bad)):
            if is_sick:
                yield _sign(subject, list(stretch))


def _sign(case: RunCase, places: Sequence[int]) -> Sign:
    """Return the sign for neighbouring checkpoints that all hold NaN or Inf."""
    checkpoints = case.run.checkpoints
    by_title: dict[str | None, Track] = {track.title: track for track in case.run.tracks}
    at = places[0]
    arrays = checkpoints[at].bad
    sick = list(dict.fromkeys(by_title[x.title] for x in arrays if x.title in by_title))
    # A weight and its bias are one place, and the weight names it.
    sick.sort(key=lambda track: not track.is_matrix)
    modules = {_module(track.title) for track in sick}
    track = sick[0] if len(modules) == 1 else None

    evidence = f"{arrays[0].name} holds {describe_bad_values(arrays[0].values)}"
    if len(arrays) > 1:
        evidence += f", and {count(len(arrays) - 1, 'other array')} as well"
    advice = [_cause(arrays)]
    if len(modules) > 1:
        reached = some((track.title for track in sick), 3)
        advice.append(f"It has reached {reached}, so the files cannot tell where it entered.")
    if track:
        for old, new in track.intervals():
            if new.at == at:
                advice += changed_settings(old, new)
    marks = [Mark(by_title.get(x.title), place) for place in places for x in checkpoints[place].bad]
    return Sign(
        evidence,
        " ".join(advice),
        at=at,
        after=case.growth.began_after(at, track),
        track=track,
        marks=list(dict.fromkeys(marks)),
    )


def _module(title: str) -> str:
    """Return `fc` for `fc.weight` and for `fc.bias`."""
    if title.endswith((".weight", ".bias", ".kernel")):
        return title.rpartition(".")[0]
    return title


def _cause(arrays: Sequence[BadArray]) -> str:
    if all(array.is_setting for array in arrays):
        return (
            "Only the optimiser's settings hold it. Check the schedule or the code that sets them."
        )
    if all(array.dtype == "float16" and not array.values.nans for array in arrays):
        return "A sum probably passed 65,504, the largest float16. Accumulate in float32."
    return "The values diverged, or a loss scale overflowed."
