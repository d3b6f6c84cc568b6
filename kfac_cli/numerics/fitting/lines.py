"""Which rows or columns of an update are at fault, where no form fits the whole of it."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Floats
from kfac_cli.numerics.fitting.forms import Fit, Mode, forms_of, predicted
from kfac_cli.numerics.fitting.problem import Problem, Selection, root_mean_square, spread
from kfac_cli.numerics.fitting.search import ODDS
from kfac_cli.numerics.fitting.solving import Weigh, guesses, refine

ROWS = 0
COLUMNS = 1
# Lines are compared in so many directions of the other axis. A fault shows in nearly any one.
DIRECTIONS = 12
# How often the better half of the lines is chosen, and fitted.
TRIMMINGS = 3
# A line is off if it is missed by so many times more than the median line, and than rounding.
STANDS_OUT = 30
# The other lines must then agree to this share, or to so many times the rounding.
AGREEMENT = 1e-3


class Fault(Enum):
    """What is wrong with some lines."""

    KEPT = auto()  # they are the gradient's own, times one number
    ZERO = auto()  # they are zero, and the gradient's are not
    OFF = auto()  # a form fits all the others


class Lines(NamedTuple):
    """Some rows or columns of an update [out, in]."""

    fault: Fault
    axis: int  # ROWS or COLUMNS
    indices: list[int]
    total: int  # how many lines that axis has
    ratio: float = 1.0  # of kept lines to the gradient's


def untouched_lines(gradient: Floats, update: Floats, rounding: float) -> Lines | None:
    """Return the lines of `update` [out, in] that are the gradient's own, or else that are zero.

    `rounding` is the relative error of the two together.
    """
    gradient_size = root_mean_square(gradient)
    update_size = root_mean_square(update)
    views = {COLUMNS: (gradient.T, update.T), ROWS: (gradient, update)}
    for axis, (before, after) in views.items():
        if kept := _kept(before / gradient_size, after / update_size, rounding):
            indices, ratio = kept
            return Lines(
                Fault.KEPT, axis, indices, len(before), ratio * update_size / gradient_size
            )
    for axis, (before, after) in views.items():
        zero = np.flatnonzero(before.any(axis=1) & ~after.any(axis=1))
        if len(zero):
            return Lines(Fault.ZERO, axis, zero.tolist(), len(before))
    return None


def _kept(before: Floats, after: Floats, rounding: float) -> tuple[list[int], float] | None:
    """Return the most rows of `after` that are one multiple of those of `before`, and that."""
    ratios = np.vecdot(before, after) / np.vecdot(before, before)
    misses = np.linalg.norm(after - ratios[:, None] * before, axis=1)
    parallel = np.flatnonzero(misses < rounding * np.linalg.norm(after, axis=1))
    if not len(parallel):
        return None
    alike = np.isclose(ratios[parallel, None], ratios[parallel], rtol=2 * rounding, atol=0)
    rows = parallel[alike[np.argmax(alike.sum(axis=1))]]
    # The ratio buys one entry, and any other agrees by chance as often as the rounding allows.
    agreeing = np.count_nonzero(before[rows]) - 1
    if len(before) * rounding**agreeing > 1 / ODDS:
        return None
    ratio = float(np.median(ratios[rows]))
    # Where a layer hardly changes the gradient, some lines are within the rounding by chance.
    # So the others must be far from it.
    others = np.delete(after, rows, axis=0)
    distance = np.linalg.norm(others - ratio * np.delete(before, rows, axis=0))
    if distance <= STANDS_OUT * rounding * np.linalg.norm(others):
        return None
    return rows.tolist(), ratio


def lines_off(problem: Problem) -> Lines | None:
    """Return the rows or columns that keep a layer with one group from fitting, if under half."""
    groups, outputs, inputs = problem.update.shape
    if groups > 1:
        return None
    for axis in (COLUMNS, ROWS):
        rows = np.arange(outputs)
        columns = np.arange(inputs)
        if axis == COLUMNS:
            rows = spread(np.abs(problem.gradient).sum(axis=(0, 2)) > 0, DIRECTIONS)
        else:
            columns = spread(np.abs(problem.gradient).sum(axis=(0, 1)) > 0, DIRECTIONS)
        part = problem.selected(Selection(problem.groups, rows, columns))
        for start in _starts(part):
            if off := _off(part, start, axis):
                return Lines(Fault.OFF, axis, off, problem.update.shape[1 + axis])
    return None


def _starts(part: Problem) -> Iterator[Fit]:
    """Yield a rough fit of each form that applies the whole layer."""
    for form in forms_of(part.curvature):
        if form.mode not in (Mode.NONE, Mode.ONLY_A, Mode.ONLY_G):
            yield from guesses(part, form, [-1.0])


def _off(part: Problem, fit: Fit, axis: int) -> list[int]:
    """Return the lines that stand out once `fit` is refined on the better half of them."""
    total = part.update.shape[1 + axis]
    as_lines = _lines_of(part, axis, np.arange(total))
    update = as_lines(part.update)
    trusted = np.arange(total)
    for _ in range(1 + TRIMMINGS):
        # The exponent is held at first, or it would bend to the faulty lines.
        free_exponent = len(trusted) < total
        fit = refine(part, fit, _lines_of(part, axis, trusted), free_exponent)
        misses = np.linalg.norm(update - as_lines(predicted(part, fit)), axis=1)
        trusted = np.argsort(misses)[: total // 2 + 1]
    rounding = STANDS_OUT * part.rounding.update
    sizes = np.linalg.norm(update, axis=1)
    is_off = (misses > STANDS_OUT * np.median(misses)) & (misses > rounding * np.median(sizes))
    share = np.linalg.norm(misses[~is_off]) / np.linalg.norm(sizes[~is_off])
    # The scale, the exponent and the dampings each buy one entry.
    agreeing = update[~is_off].size - 2 - len(fit.amounts)
    if share <= max(AGREEMENT, rounding) and agreeing * np.log(share) < -np.log(ODDS):
        return [int(index) for index in np.flatnonzero(is_off)]
    return []


def _lines_of(part: Problem, axis: int, indices: Array) -> Weigh:
    """Return the map from the eigenbasis to these rows or columns of the weight, one to a row."""
    vectors = part.curvature.a.vectors if axis == COLUMNS else part.curvature.g.vectors
    chosen = None if vectors is None else vectors[0, indices]

    def lines(values: Floats) -> Floats:
        along: Floats = values[0].T if axis == COLUMNS else values[0]
        return along[indices] if chosen is None else chosen @ along

    return lines
