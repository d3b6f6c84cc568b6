"""Checks on what the transforming commands are given, made before any value is read."""

import math

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, require_range
from kfac_cli.model.arrays import LazyArray, Shape, is_square
from kfac_cli.numerics.spectra.preconditioning import Acts
from kfac_cli.numerics.spectra.regularization import Bounds
from kfac_cli.spelling import option
from kfac_cli.text import dims


def require_shape(array: LazyArray, fits: bool, wanted: str) -> None:
    """Refuse `array` unless it `fits`. `wanted` says what it must be, as in "a square matrix"."""
    if not fits:
        raise DimensionMismatchError(
            f"{array.label} has shape {dims(array.shape)}, but must be {wanted}."
        )


def require_bounds(bounds: Bounds) -> None:
    """Refuse bounds that are out of range, or that contradict each other."""
    require_range("min_eigenvalue", bounds.min_eigenvalue, 0)
    require_range("max_eigenvalue", bounds.max_eigenvalue, 0)
    require_range("max_condition", bounds.max_condition, 1)
    if bounds.least > bounds.most:
        raise InvalidParameterError(
            f"{option('min_eigenvalue', bounds.least)} is above "
            f"{option('max_eigenvalue', bounds.most)}, so the bounds contradict each other."
        )


def require_gradient_fit(gradient: LazyArray, a: LazyArray, g: LazyArray, transpose: bool) -> None:
    """Refuse a gradient [out, in] or [out, c, kh, kw] that does not fit its factors, and say why.

    `a` is [in, in] or a diagonal [in], and `g` is [out, out]. For k groups they are stacks
    [k, in, in] and [k, out / k, out / k]. With `transpose`, the gradient begins [in, out].
    """
    is_diagonal = a.ndim == 1 and a.size > 0
    if not is_diagonal:
        require_shape(a, is_square(a.shape), "a square matrix or a stack of them")
    require_shape(g, is_square(g.shape), "a square matrix or a stack of them")
    groups = math.prod(a.shape[:-2])
    if groups != math.prod(g.shape[:-2]):
        raise DimensionMismatchError(
            f"{a.label} is {dims(a.shape)} but {g.label} is {dims(g.shape)}. "
            "Both need one matrix for each group."
        )
    require_shape(gradient, gradient.ndim >= 2, "[out, in] or [out, c, kh, kw]")
    outputs = groups * g.shape[-1]
    inputs = a.shape[-1]
    if _as_matrix(gradient.shape, groups, transpose) == (outputs, inputs):
        return
    needed = (inputs, outputs) if transpose else (outputs, inputs)
    cause = _why_unfit(gradient.shape, outputs, inputs, groups, transpose)
    raise DimensionMismatchError(
        f"{gradient.label} is {dims(gradient.shape)}, but {g.label} and {a.label} need "
        f"{dims(needed)}. {cause}"
    )


def acted_on(gradient: LazyArray, matrix: LazyArray, transpose: bool) -> Acts:
    """Return where a `matrix` [n, n] that stands for a layer acts on `gradient`, or refuse it.

    That is the last axis or, where only that fits, the first. `transpose` prefers the first.
    """
    require_shape(gradient, gradient.ndim >= 1 and gradient.size > 0, "a vector or a weight")
    widths = {Acts.LAST: gradient.shape[-1], Acts.FIRST: gradient.shape[0]}
    if gradient.ndim > 2:
        widths[Acts.FLATTENED] = math.prod(gradient.shape[1:])
    fitting = [acts for acts, width in widths.items() if width == matrix.shape[0]]
    if transpose and Acts.FIRST in fitting:
        return Acts.FIRST
    if fitting:
        return fitting[0]
    inputs = matrix.shape[0]
    cause = "Check that both are of the same layer."
    if abs(math.prod(gradient.shape[1:]) - inputs) == 1 and gradient.ndim > 1:
        cause = _why_unfit(gradient.shape, gradient.shape[0], inputs, groups=1, transpose=False)
    raise DimensionMismatchError(
        f"{gradient.label} is {dims(gradient.shape)}, but {matrix.label} needs a last or a first "
        f"axis of {inputs}. {cause}"
    )


def require_corrected_fit(
    corrected: LazyArray, gradient: LazyArray, qa: LazyArray, qg: LazyArray
) -> None:
    """Refuse corrected eigenvalues that are not [out, in], or one such matrix for each group."""
    groups = math.prod(qg.shape[:-2])
    each = (qg.shape[-1], qa.shape[-1])
    needed = each if groups == 1 else (groups, *each)
    fits = corrected.shape[-2:] == each and corrected.size == gradient.size
    require_shape(corrected, fits, f"{dims(needed)}, to fit its bases")


def _as_matrix(shape: Shape, groups: int, transpose: bool) -> tuple[int, int]:
    """Return the [out, in] of a gradient of `shape`, or (0, 0) if its groups do not divide it."""
    if not transpose:
        return shape[0], math.prod(shape[1:])
    if shape[0] % groups:
        return 0, 0
    kernel_size = math.prod(shape[2:])
    return groups * shape[1], shape[0] * kernel_size // groups


def _why_unfit(shape: Shape, outputs: int, inputs: int, groups: int, transpose: bool) -> str:
    """Return the likeliest reason that a gradient of `shape` is not [outputs, inputs]."""
    needed = (outputs, inputs)
    if transpose and _as_matrix(shape, groups, transpose=False) == needed:
        return f"It would fit without {option('transpose', True)}."
    if _as_matrix(shape, groups, transpose=True) == needed:
        return f"It would fit transposed ({option('transpose', True)}), or with A and G swapped."
    if (shape[-1], math.prod(shape[:-1])) == needed:
        return "It would fit transposed, or with A and G swapped."
    rows, columns = _as_matrix(shape, groups, transpose)
    if (rows, columns + 1) == needed:
        return (
            "A has a bias column that the gradient lacks: append the bias gradient as its last "
            f"column, or make the factors without {option('bias')}."
        )
    if (rows, columns - 1) == needed:
        return (
            "The gradient has a bias column that A lacks: drop its last column, or make the "
            f"factors with {option('bias')}."
        )
    if (rows, columns) == (outputs, groups * inputs):
        return "It is block-diagonal; with stacks it must be in the `weight` layout."
    return "Check that all three are of the same layer."
