"""The rule `stalled`."""

from collections.abc import Iterator
from dataclasses import replace

from kfac_cli.commands.history.counters import Count, highest_counts
from kfac_cli.commands.history.losses import is_fitted
from kfac_cli.commands.history.movement import Movement, finite_median, trained_matrices
from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.commands.history.stillness import IDLE, SUNK, TURNING, only_fades
from kfac_cli.commands.history.tracks import Point
from kfac_cli.numerics.precision import HALF

# Some optimisers, such as RAdam, only gather statistics in their first steps.
GATHERING = 20
# The share of a weight's entries that must be lost to rounding, or lie under epsilon.
NEARLY_ALL = 0.9
# A loss scaler halves its scale on an overflow, so a healthy run skips a few steps in a thousand.
SKIPPED = 0.5
SOME_SKIPPED = 0.03
# Under this share of its peak, a rate is at the end of its schedule, where little need move.
WINDING_DOWN = 0.1
# No schedule spends this share of its steps at a rate that float32 rounds away.
LONG_IDLE = 0.1
# Nor does one cut its rate to this share in one interval.
FALLEN_AWAY = 1e-3
# An epsilon above this was chosen. The usual ones only guard against dividing by zero.
CHOSEN_EPSILON = 1e-5
# Weights that turn less than this in an interval have a cosine of over 0.995 with the last.
BARELY = 0.1


class Stalled(HistoryRule):
    """The run goes on, and its weights do not.

    It fires when every weight matrix is the same to the bit at two checkpoints, when the optimiser
    skips half of an interval's steps, or when the loss scale falls under 1. It fires when updates
    are lost to rounding: nine in ten entries are unchanged, in 16-bit weights before the schedule's
    end, or in wider ones for a tenth of the run. It fires when epsilon is above the root of nine in
    ten entries of the second moments and the weights barely turn, or when no weight gets a gradient
    any more. A run that has fitted its data looks like that, so a loss near zero excuses it.

    Why it matters: The steps cost what they did, and nothing is learned. The loss is flat, and may
    be taken for converged.

    Example: Under float16 the logits overflow from step 125 on. The scaler skips every step, so the
    counter is 124 at steps 150 and 200, and the weights are the same.

    What to do: Mend the cause that the finding names, and go back to the last good checkpoint.
    """

    name = "stalled"
    order = 35
    severity = "error"

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        counts = highest_counts(subject.run)
        signs = [*_lost_scale(subject), *_dominant_epsilon(subject), *_skipping(subject, counts)]
        for movement in subject.movements.values():
            if movement.end <= GATHERING:
                continue
            if movement.stands_still and _others_go_on(subject, movement.at, counts):
                signs += _selected_standing(movement)
            elif movement.stands_still:
                if _step_was_due(movement.at, counts):
                    signs.append(_standing(movement, counts.get(movement.at)))
            elif sign := _rounded_away(subject, movement) or _starved(subject, movement):
                signs.append(sign)
        errors = [sign for sign in signs if sign.severity != "warning"] or signs
        if not errors:
            return
        # They are one fault. The first to show names it, and any of them may date it.
        first = min(errors, key=lambda sign: sign.at)
        after = min(sign.after for sign in errors)
        while after > 0 and after in counts and counts[after].missed > SOME_SKIPPED:
            after -= 1
        marks = [mark for sign in errors for mark in (Mark(None, sign.at), *sign.marks)]
        yield replace(first, after=after, marks=marks)


def _others_go_on(case: RunCase, at: int, counts: dict[int, Count]) -> bool:
    """Return whether a layer that is left out counted more steps than any that is selected."""
    old, new = case.run.checkpoints[at - 1 : at + 1]
    own = counts[at].after - counts[at].before if at in counts else 0
    return new.unselected_counter - old.unselected_counter > own


def _selected_standing(movement: Movement) -> list[Sign]:
    """Return a sign if the selected weights had been trained. Any others are frozen on purpose."""
    if not any(point.weight_moved for track in movement.intervals for point in track.points):
        return []
    sign = Sign(
        f"every selected weight matrix is that of step {movement.start} to the bit",
        "The optimiser goes on with layers that are left out.",
        "Check requires_grad, and that these layers still run.",
        at=movement.at,
        after=movement.at - 2,
        marks=[Mark(*mark) for mark in movement.marks],
    )
    return [sign]


def _step_was_due(at: int, counts: dict[int, Count]) -> bool:
    """Return False where gradients are accumulated over more batches than lie between two saves."""
    count = counts.get(at)
    rising = [x for x in counts.values() if x.after > x.before]
    if count is None or count.after != count.before or not rising:
        return True
    # A save comes at or after a step, so the least ratio is the nearest to the true one.
    batches = min(x.interval.new.step / max(x.after, 1) for x in rising)
    return batches < 2 or count.interval.new.step >= (count.after + 1) * batches


def _standing(movement: Movement, count: Count | None) -> Sign:
    """Return the sign for weights that are all the same to the bit."""
    at = movement.at
    old_rate = movement.typical(lambda interval: interval.old.rate)
    new_rate = movement.typical(lambda interval: interval.new.rate)
    # Both checkpoints have the fault, unless something shows that it began with the older.
    after = at - 2
    cause = "Check that the optimiser steps, and that it holds this model's parameters."
    if new_rate == 0:
        cause = "The learning rate is 0. Check the schedule's length, and its state after a resume."
        if old_rate:
            after = at - 1
    elif count and count.after == count.before:
        cause = (
            "The optimiser's counter stands still too, so every step is skipped. Look for an "
            "overflow under a loss scaler."
        )
        if count.kept_step:
            after = at - 1
    evidence = f"every weight matrix is that of step {movement.start} to the bit"
    marks = [Mark(*mark) for mark in movement.marks]
    return Sign(evidence, cause, at=at, after=after, marks=marks)


def _skipping(case: RunCase, counts: dict[int, Count]) -> Iterator[Sign]:
    for at, count in counts.items():
        if _others_go_on(case, at, counts):
            continue
        if count.missed >= SKIPPED and count.after > count.before and at not in case.restarts:
            old, new = count.interval
            yield Sign(
                f"the optimiser took {count.after - count.before} of the {new.step - old.step} "
                f"steps since step {old.step}",
                "The others were skipped. Look for an overflow under a loss scaler.",
                at=at,
                after=at - 1,
            )


def _lost_scale(case: RunCase) -> Iterator[Sign]:
    for at, checkpoint in enumerate(case.run.checkpoints):
        scale = checkpoint.records.loss_scale
        if scale is not None and scale < 1:
            yield Sign(
                f"the loss scale has fallen to {scale:.3g}",
                "The gradients overflow at any scale, so the forward pass does, and the scaler "
                "skips the steps.",
                "Look for activations past 65,504, or train in bfloat16.",
                at=at,
                after=at - 1,
            )


def _rounded_away(case: RunCase, movement: Movement) -> Sign | None:
    weights = [new.weight for _, new in movement.intervals.values() if new.weight]
    unchanged = _unchanged(movement)
    if unchanged < NEARLY_ALL:
        return None
    # It began where most entries first stood still.
    first = movement.at
    while first - 1 in case.movements and _unchanged(case.movements[first - 1]) > 0.5:
        first -= 1
    track, interval = next(iter(movement.intervals.items()))
    peak = max(max(x.rate or 0.0, x.layer.settings.get("initial_lr", 0.0)) for x in track.points)
    rates = [point.rate for point in interval if point.rate is not None]
    dtype = weights[0].dtype
    # With no rate saved, these may be the last steps of a schedule.
    is_sure = bool(rates)
    if dtype in HALF:
        if rates and min(rates) < WINDING_DOWN * peak:
            return None
        remedy = "Keep a float32 master copy, or round stochastically."
    else:
        # Sparse updates also leave most entries alone, but they turn the weight.
        idle_steps = movement.end - case.movements[first].start
        if (movement.change or 0.0) > IDLE or idle_steps < LONG_IDLE * movement.end:
            return None
        # Gradients also shrink as the data is fitted, and SGD's steps with them.
        fitted = is_fitted(case.run, movement.at)
        if fitted:
            return None
        is_sure = is_sure and (fitted is False or min(rates) < FALLEN_AWAY * peak)
        remedy = "Check the learning rate and its schedule."
    return Sign(
        f"{unchanged:.0%} of the entries of most weights are those of step {movement.start}",
        f"The updates are smaller than {dtype}'s rounding, and are lost.",
        remedy,
        "error" if is_sure else "warning",
        at=movement.at,
        after=first - 1 if _rate_fell_away(case.movements[first]) else first - 2,
        marks=[Mark(*mark) for mark in movement.marks],
    )


def _rate_fell_away(movement: Movement) -> bool:
    """Return whether the rate all but vanished in the interval, so that its start was sound."""
    old_rate = movement.typical(lambda interval: interval.old.rate) or 0.0
    new_rate = movement.typical(lambda interval: interval.new.rate) or 0.0
    return new_rate < FALLEN_AWAY * old_rate


def _starved(case: RunCase, movement: Movement) -> Sign | None:
    """Return a sign if no matrix got a gradient in the interval, and none has since."""
    at = movement.at
    intervals = movement.intervals.values()
    if not all(map(only_fades, intervals)) or case.is_ruined(at) or is_fitted(case.run, at):
        return None
    faded = _first_moments(movement)
    last = _first_moments(case.movements[max(case.movements)])
    if last > max(faded, SUNK):
        return None
    # A moment can vanish within one long interval, which says nothing against the last checkpoint.
    after = at - 1 if faded < SUNK else at - 2
    return Sign(
        f"every matrix's first moment has only decayed since step {movement.start}",
        "No gradient reaches the weights.",
        "Unless the loss is zero, look at the labels' mask, the clipping and zero_grad.",
        "warning" if is_fitted(case.run, at) is None else "error",
        at=at,
        after=after,
        marks=[Mark(*mark) for mark in movement.marks],
    )


def _first_moments(movement: Movement) -> float:
    """Return the typical norm of a first moment at the end of an interval, or else 0."""
    return movement.typical(lambda x: x.new.state.first_norm if x.new.state else None) or 0.0


def _unchanged(movement: Movement) -> float:
    """Return the typical share of entries that are the same, in the weights that moved at all."""
    weights = [new.weight for _, new in movement.intervals.values() if new.weight]
    return finite_median(weight.unchanged for weight in weights if weight.moved) or 0.0


def _dominant_epsilon(case: RunCase) -> Iterator[Sign]:
    points: dict[int, list[Point]] = {}
    for track in trained_matrices(case.run):
        for point in track.points:
            if point.state and point.state.share_under_epsilon is not None:
                points.setdefault(point.at, []).append(point)
    for at, own in points.items():
        share = finite_median(point.state.share_under_epsilon for point in own if point.state)
        epsilon = max(point.layer.settings.get("eps", 0.0) for point in own)
        movement = case.movements.get(at + 1) or case.movements.get(at)
        if share is None or share < NEARLY_ALL or movement is None:
            continue
        turn = movement.change or 0.0
        # A run that has fitted its data has gradients under any epsilon, and is done.
        if epsilon > CHOSEN_EPSILON or case.raised("eps", at):
            is_stalled = turn < BARELY
            remedy = "Lower epsilon."
        else:
            is_stalled = turn < TURNING and is_fitted(case.run, at) is False
            remedy = "Look for what shrinks the gradients, such as clipping or a scale on the loss."
        if is_stalled:
            yield Sign(
                f"epsilon ({epsilon:g}) is above the root of {share:.0%} of most second moments",
                "It divides every step, so the weights barely move.",
                remedy,
                at=at,
                after=at - 1,
            )
