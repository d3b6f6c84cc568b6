"""A state has all its arrays, and they belong to its weight."""

import math

from kfac_cli.commands.check.rule import ArrayHit
from kfac_cli.commands.check.subjects import ParameterCase
from kfac_cli.model.arrays import Shape
from kfac_cli.numerics.precision import EPS, SMALLEST_NORMAL, float_type
from kfac_cli.spelling import option
from kfac_cli.text import dims


def lacks_an_array(case: ParameterCase) -> ArrayHit | None:
    """A parameter that has a state has every array that its optimiser always keeps for it."""
    moments = case.moments
    arrays = [*moments.judged, *case.layer.entries, *moments.rest, moments.counter]
    left = next(filter(None, arrays), None)
    if not (moments.absent and left):
        return None
    evidence = f"it has no {moments.absent} beside it"
    cause = "That was lost in saving, and the optimiser cannot take a step without it."
    return ArrayHit(evidence, cause, array=left)


def wrong_shape(case: ParameterCase) -> ArrayHit | None:
    """A known optimiser's moments, and a master copy, have the shape of their weight."""
    moments = case.moments
    own = [entry for entry in (moments.master, *moments.like_weight) if entry]
    cause = "It belongs to another parameter, or the model was changed after it was made."
    if weight := case.layer.weight:
        whole = weight.array.shape
        for entry in (*own, *moments.reduced):
            shape = entry.array.shape
            fits = _is_reduced_from if entry in moments.reduced else _is_part_of
            if not fits(shape, whole):
                evidence = f"it is {dims(shape)}, and its weight {dims(whole)}"
                return ArrayHit(evidence, cause, _doubt_the_names(case), array=entry)
    for entry in own[1:]:
        if entry.array.size != own[0].array.size:
            evidence = (
                f"it is {dims(entry.array.shape)}, and {own[0].name} {dims(own[0].array.shape)}"
            )
            return ArrayHit(evidence, cause, array=entry)
    return None


def _is_part_of(shape: Shape, whole: Shape) -> bool:
    """Return whether `shape` is `whole` with axes merged, or one rank's share of it."""
    size = math.prod(shape)
    if size == math.prod(whole):
        return shape == whole or len(shape) != len(whole)
    if len(shape) == 1 and len(whole) > 1:
        return size < math.prod(whole)
    if len(shape) != len(whole):
        return False
    # Two or more ranks share one axis, so each has at most half of it, rounded up.
    cut = [(own, all_) for own, all_ in zip(shape, whole, strict=True) if own != all_]
    return len(cut) == 1 and cut[0][0] <= math.ceil(cut[0][1] / 2)


def _is_reduced_from(shape: Shape, whole: Shape) -> bool:
    """Return whether `shape` is a part of `whole`, once its axes of length 1 are filled out."""
    if len(shape) != len(whole):
        return True  # axes were merged first, and nothing says which
    filled = tuple(all_ if own == 1 else own for own, all_ in zip(shape, whole, strict=True))
    return _is_part_of(filled, whole)


def master_unlike_weight(case: ParameterCase) -> ArrayHit | None:
    """A master copy rounds to its weight."""
    master = case.moments.master
    weight = case.measured.finite(case.layer.weight)
    distance = case.measured.master_distance
    if not (master and weight and distance and case.measured.finite(master)):
        return None
    # The weight may have been widened for saving, so the coarsest usual type sets the limit.
    eps = max(EPS[float_type(weight.dtype)], EPS["bfloat16"])
    lost = math.sqrt(master.array.size) * SMALLEST_NORMAL["float16"] * EPS["float16"]
    if distance <= 2 * eps * weight.frobenius + lost:
        return None
    share = distance / weight.frobenius if weight.frobenius else math.inf
    amount = f"{share:.0%}" if share < 10 else f"{share:.3g} times its norm"
    return ArrayHit(
        f"the master copy is {amount} off its weight, and rounding explains {eps:.1%}",
        "It was saved out of place, or the weight was changed without it. The next step will "
        "replace the weight with it.",
        _doubt_the_names(case),
        array=master,
    )


def _doubt_the_names(case: ParameterCase) -> str | None:
    """Return the remedy for a state unlike its weight, if the user's names paired the two."""
    if not case.has_given_name:
        return None
    return (
        f"First check that {option('names')} lists the parameters in the optimiser's order, group "
        "by group. If it does, resume from another checkpoint."
    )
