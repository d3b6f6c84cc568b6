"""Rules on what one checkpoint shows outright: NaN and Inf, and a counter that fell."""

from collections.abc import Iterator
from itertools import groupby

from kfac_cli.commands.history.run import Point, Run, Track
from kfac_cli.commands.history.signs import Sign, changed_settings, intervals
from kfac_cli.refusals import describe_bad_values
from kfac_cli.text import count, some

LOST = (
    "Its state was lost in a resume. Load the optimiser's and the preconditioner's state dicts "
    "with the model's."
)


def restarted(run: Run) -> Iterator[Sign]:
    counted: dict[int, list[tuple[Track, Point, Point]]] = {}
    for track in run.tracks.values():
        for old, new in intervals(track, set()):
            if old.schedule.step is not None and new.schedule.step is not None:
                counted.setdefault(new.at, []).append((track, old, new))
    for at, layers in sorted(counted.items()):
        # A frozen layer's counter stands still, so only the run's highest can be said to lag.
        _, old, new = max(layers, key=lambda x: (x[2].schedule.step, x[1].schedule.step))
        fallen = [x for x in layers if _counters(x[1], x[2])[1] < _counters(x[1], x[2])[0]]
        if fallen or _began_anew(old, new):
            whole = len(fallen) in (0, len(layers)) or len(fallen) > 2
            track, old, new = fallen[0] if fallen else (layers[0][0], old, new)
            evidence = "the optimiser's counter went from {} to {}".format(*_counters(old, new))
            evidence += f" while the run went on from step {old.step}"
            marks = tuple((x[0], at) for x in fallen or layers)
            yield Sign(
                "restarted",
                "error",
                at,
                at - 1,
                None if whole else track,
                evidence,
                LOST,
                (0,),
                marks,
            )


def _counters(old: Point, new: Point) -> tuple[int, int]:
    return old.schedule.step or 0, new.schedule.step or 0


def _began_anew(old: Point, new: Point) -> bool:
    """Has a counter that kept step with the run lost its past, and yet passed its old value?"""
    (before, now), span = _counters(old, new), new.step - old.step
    # Mixed precision skips a few steps, but not a fifth of them.
    return abs(before - old.step) <= 1 and before < now <= span and before > span / 5


def non_finite(run: Run) -> Iterator[Sign]:
    """A sign where NaN or Inf appears, which marks the later checkpoints that hold some."""
    by_title = {track.title: track for track in run.tracks.values()}
    for sick, stretch in groupby(enumerate(run.checkpoints), lambda item: bool(item[1].bad)):
        if not sick:
            continue
        (at, first), *_ = checkpoints = list(stretch)
        held = ((layer, i) for i, x in checkpoints for _, layer, _, _ in x.bad)
        marks = tuple(dict.fromkeys((by_title.get(layer or ""), i) for layer, i in held))
        layers = list(dict.fromkeys(layer for _, layer, _, _ in first.bad if layer in by_title))
        # A weight and its bias are one place, and the weight names it.
        modules = {
            x.rpartition(".")[0] if x.endswith((".weight", ".bias", ".kernel")) else x
            for x in layers
            if x
        }
        tracks = sorted((by_title[x] for x in layers if x), key=lambda track: not track.matrix)
        name, _, dtype, bad = first.bad[0]
        evidence = f"{name} holds {describe_bad_values(bad)}"
        evidence += f", and {count(len(first.bad) - 1, 'other array')} as well" * bool(
            first.bad[1:]
        )
        track, advice = (
            tracks[0] if len(modules) == 1 else None,
            "The values diverged, or a loss scale overflowed.",
        )
        if all(x[2] == "float16" and not x[3].nans for x in first.bad):
            advice = f"A sum probably passed 65,504, the largest {dtype}. Accumulate in float32."
        if len(modules) > 1:
            advice += (
                f" It has reached {some((x.title for x in tracks), 3)}, so the files cannot tell "
                "where it entered."
            )
        for old, new in intervals(track, set()) if track else ():
            advice += changed_settings(old, new) * (new.at == at)
        yield Sign("non-finite", "error", at, at - 1, track, evidence, advice, (2,), marks)
