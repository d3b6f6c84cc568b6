"""Finds the simplest form that fits an update, and which of its parameters the data tell.

Every form is fitted on a sample of the entries. The likeliest of those fits says how far rounding
may move each entry, and by that one yardstick the forms are then verified on all entries.
"""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.fitting.forms import Fit, Mode, forms_of, predicted, true_scale
from kfac_cli.numerics.fitting.noise import deviations, log_chance
from kfac_cli.numerics.fitting.problem import Problem, root_mean_square
from kfac_cli.numerics.fitting.solving import (
    amount_range,
    guesses,
    over,
    refine,
    rescaled,
    with_amount,
)

# Those of K-FAC, of a whitening and of Shampoo. One of them is simpler than any other.
USUAL_EXPONENTS = -1.0, -0.5, -0.25
# An unrelated update may pass for a fit about once in so many times.
ODDS = 1e6
# A right form may lose to a less simple one, which luck favours, once in so many times at most.
LUCKY_ODDS = 1e3
# A value is told if neither so many times it, nor that part of it, fits as well.
TOLD_WITHIN = 2.0
# A damping under this share of the least eigenvalue changes no entry by more than that share.
NEGLIGIBLE = 1e-3
# The tolerance is of first order, which means nothing once it nears the update's own size.
LARGEST_TOLERANCE = 0.5


class Doubt(Enum):
    """Why an update that no fit is reported for may yet be right."""

    CHANCE = auto()  # an unrelated update might fit as well
    ROUNDING = auto()  # the layer amplifies the rounding to the size of the update, or of the miss


class Told(NamedTuple):
    """The parameters of a fit. Each is None where the data cannot tell it."""

    exponent: float | None
    scale: float | None
    amounts: tuple[float | None, ...]
    rival_modes: tuple[Mode, ...] = ()  # the less simple ones that fit too, with other dampings


class Outcome(NamedTuple):
    """The simplest fit with its parameters or, if `told` is None, the nearest that failed."""

    fit: Fit
    residual: float  # ||update - prediction|| / ||update||
    tolerance: float  # the residual that rounding may leave
    told: Told | None = None
    doubt: Doubt | None = None


class _Candidate(NamedTuple):
    fit: Fit
    free_exponent: bool

    @property
    def parameters(self) -> int:
        """How many numbers were fitted, with the scale."""
        count = 1 + len(self.fit.amounts)
        return count + 1 if self.free_exponent else count


class _Yardstick(NamedTuple):
    """Entries of a problem, the deviation of each, and the misfit up to which a fit is accepted."""

    problem: Problem
    deviation: Floats
    limit: float

    def misfit(self, fit: Fit) -> float:
        """Return the root mean square of what `fit` misses, with each entry in its deviation."""
        misses = self.problem.update - predicted(self.problem, fit)
        return root_mean_square(misses / self.deviation)

    def refitted(self, start: Fit, free_exponent: bool, held: Sequence[int] = ()) -> Fit | None:
        """Return the best fit near `start`, if it is accepted."""
        fit = refine(self.problem, start, over(self.deviation), free_exponent, held)
        return fit if self.misfit(fit) <= self.limit else None


def search(problem: Problem) -> Outcome:
    """Return the simplest fit of `problem` that is within its rounding, and is no chance."""
    selection = problem.sample()
    sample = problem.selected(selection)
    candidates = sorted(_candidates(sample), key=lambda x: (x.parameters, x.free_exponent))
    likeliest = min(candidates, key=lambda candidate: _surprise(sample, candidate.fit))
    deviation = deviations(problem, likeliest.fit)
    tolerance = root_mean_square(deviation)
    whole = _Yardstick(problem, deviation, 1.0)
    part = _Yardstick(sample, selection.of(deviation), 1.0)
    best = refine(sample, likeliest.fit, over(part.deviation), likeliest.free_exponent)
    least_misfit = whole.misfit(best)

    doubt = None
    if least_misfit <= 1:
        whole = whole._replace(limit=_limit(whole, least_misfit))
        # A sample leans to the ends of the spectrum, where the errors may be larger.
        leaning = max(1.0, part.misfit(best) / least_misfit) if least_misfit else 1.0
        part = part._replace(limit=whole.limit * leaning)
        for candidate in candidates:
            fit = part.refitted(candidate.fit, candidate.free_exponent)
            if fit is None or not whole.misfit(fit) <= whole.limit:
                continue
            residual = _residual(problem, fit)
            doubt = _doubt(sample, candidate._replace(fit=fit), residual, whole.limit * tolerance)
            if doubt is None:
                told = _told(part, fit, candidate.free_exponent)
                if all(told.amounts):
                    told = told._replace(rival_modes=_rival_modes(part, fit, candidates))
                return Outcome(fit, residual, tolerance, told)
    fits = [rescaled(sample, candidate.fit, np.asarray) for candidate in candidates]
    nearest = min(fits, key=lambda fit: _residual(sample, fit))
    residual = _residual(problem, nearest)
    if doubt is None and residual <= tolerance:
        doubt = Doubt.ROUNDING
    return Outcome(nearest, residual, tolerance, doubt=doubt)


def _candidates(sample: Problem) -> Iterator[_Candidate]:
    """Yield a fit of each form, with each usual exponent and with a free one."""
    for form in forms_of(sample.curvature):
        if form.mode is Mode.NONE:
            yield _Candidate(rescaled(sample, Fit(form, 0.0, ()), np.asarray), False)
            continue
        exponents = [*USUAL_EXPONENTS, None]
        for exponent, guess in zip(exponents, guesses(sample, form, exponents), strict=True):
            # The deviations depend on the fit, so they are taken from the guess, and then anew.
            fit = rescaled(sample, guess, np.asarray)
            for _ in range(2):
                fit = refine(sample, fit, over(deviations(sample, fit)), exponent is None)
            yield _Candidate(fit, exponent is None)


def _surprise(sample: Problem, fit: Fit) -> float:
    """Return minus the log-likelihood of an entry, so that a wide tolerance is no advantage."""
    deviation = deviations(sample, fit)
    misfit = _Yardstick(sample, deviation, 1.0).misfit(fit)
    surprise = float(np.log(misfit) + np.log(deviation).mean())
    return math.inf if math.isnan(surprise) else surprise


def _limit(whole: _Yardstick, least_misfit: float) -> float:
    """Return the misfit up to which a fit is as good as the best one, which has `least_misfit`.

    The deviations are bounds, and the best fit shows how much of them there really is. With n
    independent errors it shows a share t of that by luck, with a chance of about t^n, and a
    factor's errors may be as few as its eigenvalues. The update's own rounding is always allowed.
    """
    widths = [width for width in whole.problem.update.shape[1:] if width > 1]
    luck = TOLD_WITHIN * LUCKY_ODDS ** (1 / min(widths, default=1))
    own_rounding = whole.problem.rounding.update * root_mean_square(1 / whole.deviation)
    return min(1.0, max(luck * least_misfit, own_rounding))


def _residual(problem: Problem, fit: Fit) -> float:
    """Return ||update - prediction|| / ||update||, or Inf if the prediction is not finite."""
    misses = problem.update - predicted(problem, fit)
    residual = float(np.linalg.norm(misses) / np.linalg.norm(problem.update))
    return math.inf if math.isnan(residual) else residual


def _doubt(
    sample: Problem, candidate: _Candidate, residual: float, tolerance: float
) -> Doubt | None:
    """Return why a fit that is within the tolerance cannot be trusted, if it cannot."""
    # Where the tolerance means nothing, a fit must speak for itself, with half of the digits.
    if tolerance > LARGEST_TOLERANCE and residual > math.sqrt(sample.rounding.update):
        return Doubt.ROUNDING
    prediction = predicted(sample, candidate.fit)
    if log_chance(sample, prediction, candidate.parameters) > -math.log(ODDS):
        return Doubt.CHANCE
    return None


def _told(part: _Yardstick, fit: Fit, free_exponent: bool) -> Told:
    """Return those parameters of an accepted `fit` that no quite different fit shares it with."""
    if fit.form.mode is Mode.NONE:
        return Told(None, true_scale(part.problem, fit), ())
    rivals = []
    for ratio in (TOLD_WITHIN, 1 / TOLD_WITHIN):
        # Where a damping swamps the layer, only the exponent over the damping shows.
        amounts = tuple(ratio * amount for amount in fit.amounts)
        other = fit._replace(exponent=ratio * fit.exponent, amounts=amounts)
        rivals.append(part.refitted(other, free_exponent=False))
    if any(rivals):
        return Told(None, None, (None,) * len(fit.amounts))

    scale = true_scale(part.problem, fit)
    is_scale_told = True
    told: list[float | None] = []
    for place, amount in enumerate(fit.amounts):
        negligible = NEGLIGIBLE * amount_range(part.problem, fit.form.dampings[place])[0]
        # Under pi the amount is the root of the damping.
        ratio = math.sqrt(TOLD_WITHIN) if fit.form.mode is Mode.PI else TOLD_WITHIN
        others = [amount * ratio, amount / ratio]
        if amount < negligible and part.refitted(
            with_amount(fit, place, 0), free_exponent, [place]
        ):
            amount = 0.0
            others = [negligible]
        rivals = [part.refitted(with_amount(fit, place, x), free_exponent, [place]) for x in others]
        told.append(None if any(rivals) else amount)
        for rival in filter(None, rivals):
            # A damping that swamps a factor goes into the scale.
            change = abs(np.log(np.abs(np.divide(rival.scale, fit.scale))))
            if change > abs(fit.exponent) * math.log(ratio) / 2:
                is_scale_told = False
    return Told(fit.exponent, scale if is_scale_told else None, tuple(told))


def _rival_modes(part: _Yardstick, fit: Fit, candidates: list[_Candidate]) -> tuple[Mode, ...]:
    """Return the other modes that are accepted at the exponent of `fit`.

    `separate` holds `factor` and `pi`, so it counts only if one of its dampings may be far off.
    """
    if fit.form.mode not in (Mode.FACTOR, Mode.PI, Mode.EXACT):
        return ()
    nearest_exponent = min(USUAL_EXPONENTS, key=lambda exponent: abs(exponent - fit.exponent))
    modes = []
    for candidate in candidates:
        mode = candidate.fit.form.mode
        is_other = mode in (Mode.PI, Mode.EXACT, Mode.SEPARATE) and mode is not fit.form.mode
        is_nearest = candidate.fit.exponent == nearest_exponent
        if not (is_other and is_nearest):
            continue
        rival = part.refitted(candidate.fit._replace(exponent=fit.exponent), free_exponent=False)
        if rival and (mode is not Mode.SEPARATE or None in _told(part, rival, False).amounts):
            modes.append(mode)
    return tuple(dict.fromkeys(modes))
