"""The arithmetic of the commands as functions. They never change their arguments.

They take arrays of NumPy, PyTorch or JAX, or anything NumPy can make an array of.
Arithmetic is in float64. A result is float32 when every input is a float of at most 32 bits,
and float64 otherwise.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from kfac_cli.choices import Approximation, DampingMode, FloatType, GroupLayout, Normalize, choose
from kfac_cli.commands.transform import algebra, preconditioning
from kfac_cli.commands.transform.operands import require_bounds, require_shape
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, KfacError, require_range
from kfac_cli.model.arrays import Array, Floats, LazyArray, is_square
from kfac_cli.model.damping import NO_DAMPING
from kfac_cli.numerics.accumulate import run_here
from kfac_cli.numerics.differences.comparison import Comparison, Tolerance
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import narrow, result_type
from kfac_cli.numerics.spectra.measure import measure
from kfac_cli.numerics.spectra.regularization import Bounds, regularize
from kfac_cli.options.damping import damping_from
from kfac_cli.samples import statistics
from kfac_cli.samples.factors import Method, require_grad_scale
from kfac_cli.samples.geometry import Convolution, SizesLike
from kfac_cli.samples.moments import moment_tasks
from kfac_cli.samples.pairing import channel_samples, pair_up
from kfac_cli.sources.formats.live import live_array
from kfac_cli.spelling import as_keywords

P = ParamSpec("P")
T = TypeVar("T")


def _keywords(**names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes a function's errors name its own arguments, where these are not the command's."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            try:
                return function(*arguments, **keywords)
            except KfacError as error:
                error.args = (as_keywords(error.text, {"dtype": "float64 inputs", **names}),)
                raise

        return call

    return decorate


@_keywords(kernel="kernel_size")
def conv_kfac_update(
    input_patches: ArrayLike,
    output_gradients: ArrayLike,
    kernel_size: SizesLike | None,
    stride: SizesLike = (1, 1),
    padding: SizesLike = (0, 0),
    *,
    dilation: SizesLike = (1, 1),
    bias: bool = False,
    channel_axis: int | None = None,
) -> Array:
    """gradients^T @ patches / samples, shaped [out, in]; zeros when there are no samples.

    The arrays are [samples, in] and [samples, out], or any other pair that `kfac conv-stat` takes.
    """
    convolution = Convolution(kernel_size, stride, padding, dilation)
    arrays = _wrap(input_patches, "input_patches"), _wrap(output_gradients, "output_gradients")
    layer = statistics.LayerSamples([pair_up(*arrays, convolution, channel_axis)], 1, bias)
    return _typed(_cross(layer)[0], *arrays)


@_keywords(groups="num_groups")
def grouped_conv_kfac(
    input: ArrayLike, gradients: ArrayLike, num_groups: int, layout: str = "dense"
) -> Array:
    """gradients^T @ input / samples for each group of contiguous columns.

    `input` is [samples, in] and `gradients` [samples, out]. The `dense` layout is block-diagonal
    [out, in], and `weight` is [out, in / groups]. OptiRS returns the transpose of `dense`, which
    is `in-out` here. With no samples the result is zeros.
    """
    arrangement = choose(GroupLayout, "layout", layout)
    arrays = _wrap(input, "input"), _wrap(gradients, "gradients")
    layer = statistics.LayerSamples([pair_up(*arrays, Convolution())], num_groups)
    return _typed(statistics.arrange(_cross(layer), arrangement), *arrays)


@_keywords()
def batchnorm_statistics(
    input: ArrayLike, eps: float = 0.0, *, channel_axis: int | None = None
) -> tuple[Array, Array]:
    """Each channel's mean, and its biased variance plus `eps`, of `input` [samples, channels].

    With no samples the mean is 0 and the variance 1.
    """
    require_range("eps", eps, 0)
    array = _wrap(input, "input")
    samples = channel_samples(array, channel_axis)
    if not array.size:
        return _typed(np.zeros(samples.features), array), _typed(np.ones(samples.features), array)
    moments = run_here(moment_tasks([samples]))
    return _typed(moments.mean, array), _typed(moments.squares / moments.count + eps, array)


@_keywords()
def kronecker_factors(
    input: ArrayLike,
    gradients: ArrayLike,
    *,
    kernel: SizesLike | None = None,
    stride: SizesLike = 1,
    padding: SizesLike = 0,
    dilation: SizesLike = 1,
    spatial_dims: int | None = None,
    padding_mode: str = "zeros",
    transposed: bool = False,
    output_padding: SizesLike = 0,
    bias: bool = False,
    groups: int = 1,
    mask: ArrayLike | None = None,
    normalize: str = "samples",
    grad_scale: float = 1.0,
    approximation: str = "expand",
    ekfac: bool = False,
    channel_axis: int | None = None,
) -> tuple[Array, ...]:
    """A = sum(a a^T) [in, in] and G = sum(g g^T) [out, out], divided as `normalize` says.

    The keywords are the options of `kfac factors`. With `ekfac`, QA, QG and the corrected
    eigenvalues [out, in] follow. With several groups, all are stacks. With no samples, the
    factors are zeros.
    """
    require_grad_scale(grad_scale)
    kind = choose(Approximation, "approximation", approximation)
    method = Method(choose(Normalize, "normalize", normalize), grad_scale, kind, bool(ekfac))
    convolution = Convolution(
        kernel, stride, padding, dilation, spatial_dims, padding_mode, transposed, output_padding
    )
    arrays = _wrap(input, "input"), _wrap(gradients, "gradients")
    batch = pair_up(*arrays, convolution, channel_axis)
    batch = batch if mask is None else batch.masked(_wrap(mask, "mask"))
    layer = statistics.LayerSamples([batch], groups, bias)
    if layer.samples:
        return tuple(_typed(x, *arrays) for x in method.results(layer, run_here).values())
    layer.divisors(method.normalize, method.reduce)
    a, g = layer.group_in, layer.group_out
    empty = np.zeros((a, a)), np.zeros((g, g)), np.eye(a), np.eye(g), np.zeros((g, a))
    stacks = (np.stack([x] * groups) if groups > 1 else x for x in empty[: 5 if ekfac else 2])
    return tuple(_typed(x, *arrays) for x in stacks)


@_keywords()
def precondition(
    gradient: ArrayLike,
    a: ArrayLike,
    g: ArrayLike,
    *,
    damping: float = 0.0,
    relative_damping: float | None = None,
    damping_mode: str = "factor",
    precision: str | None = None,
    transpose: bool = False,
) -> Array:
    """G^-1 @ gradient @ A^-1 under damping, in the shape of `gradient`.

    `gradient` is [out, in] or [out, c, kh, kw]; `a` and `g` are matrices, or stacks by group.
    A vector `a` is the diagonal of an Embedding's A.
    The keywords are the options of `kfac precondition`.
    """
    mode = choose(DampingMode, "damping_mode", damping_mode)
    rounding = None if precision is None else choose(FloatType, "precision", precision)
    amount = damping_from(damping or None, relative_damping)
    arrays = _wrap(gradient, "gradient"), _wrap(a, "a"), _wrap(g, "g")
    found = preconditioning.precondition(*arrays, amount or NO_DAMPING, mode, rounding, transpose)
    return _typed(found.update, *arrays)


@_keywords()
def eigenvalue_regularization(matrix: ArrayLike, min_eigenvalue: float) -> Array:
    """The symmetric part of `matrix` [n, n], with no eigenvalue below `min_eigenvalue`."""
    bounds, array = Bounds(min_eigenvalue), _wrap(matrix, "matrix")
    require_bounds(bounds)
    require_shape(array, array.ndim == 2 and is_square(array.shape), "a square matrix")
    result = regularize(array, bounds, 0.0, result_type([array.dtype]))
    assert result is not None
    if result.overshot is not None:
        reached = f"{result.overshot:.3g} to {result.after.low:.3g}"
        warnings.warn(f"the margin for rounding raised the floor from {reached}", stacklevel=2)
    return result.matrix


@_keywords(min="min_val", max="max_val")
def clamp_eigenvalues(eigenvalues: ArrayLike, min_val: float, max_val: float) -> Array:
    """The vector `eigenvalues` [n], held within [min_val, max_val]."""
    array = _wrap(eigenvalues, "eigenvalues")
    return _typed(algebra.clamp(array, min_val, max_val, result_type([array.dtype])), array)


@_keywords()
def condition_number_svd_approx(matrix: ArrayLike) -> float:
    """The exact 2-norm condition number of `matrix` [m, n]: inf if singular, nan if not finite."""
    array = _wrap(matrix, "matrix")
    require_shape(array, array.ndim == 2 and array.size > 0, "a matrix with entries")
    return measure(array).damped().condition


@_keywords()
def matrices_approx_equal(a: ArrayLike, b: ArrayLike, tolerance: float) -> bool:
    """Is every |a - b| at most `tolerance`? False for different shapes, NaN or Inf."""
    require_range("tolerance", tolerance, 0)
    return Comparison(Tolerance(tolerance, 0.0)).judge(_wrap(a, "a"), _wrap(b, "b")).passed


@_keywords()
def kronecker_product_approx(a: ArrayLike, b: ArrayLike) -> Array:
    """The exact Kronecker product of `a` [m, n] and `b` [p, q], shaped [m p, n q]."""
    arrays = _wrap(a, "a"), _wrap(b, "b")
    return _typed(algebra.kron(*arrays), *arrays)


@_keywords()
def exponential_moving_average(current_value: ArrayLike, new_value: ArrayLike, decay: float) -> Any:
    """decay * current_value + (1 - decay) * new_value, for two scalars or two like arrays."""
    arrays = _wrap(current_value, "current_value"), _wrap(new_value, "new_value")
    average = algebra.moving_average(*arrays, decay)
    return _typed(average, *arrays) if average.ndim else float(average)


@_keywords()
def trace(matrix: ArrayLike) -> float:
    """The sum of the main diagonal of `matrix` [m, n]."""
    array = _wrap(matrix, "matrix")
    require_shape(array, array.ndim == 2, "a 2-D matrix")
    return float(np.trace(array.read(), dtype=np.float64))


@_keywords()
def frobenius_norm(matrix: ArrayLike) -> float:
    """The root of the sum of squares, without overflow on the way."""
    return frobenius(_wrap(matrix, "matrix").read())


@_keywords()
def diag_matrix(diagonal: ArrayLike) -> Array:
    """The [n, n] matrix with the vector `diagonal` [n] on its diagonal."""
    array = _wrap(diagonal, "diagonal")
    return _typed(algebra.diagonal(array), array)


@_keywords()
def symmetrize(matrix: ArrayLike) -> Array:
    """(M + M^T) / 2 of `matrix` [n, n]."""
    array = _wrap(matrix, "matrix")
    return _typed(algebra.symmetric_part(array), array)


def _wrap(values: ArrayLike, label: str) -> LazyArray:
    try:
        array = None if isinstance(values, np.ndarray) else live_array(values)
        array = array or live_array(np.asarray(values))
    except ValueError as error:
        raise DimensionMismatchError(f"{label} is not rectangular: {error}") from error
    if not isinstance(array, LazyArray):
        raise InvalidParameterError(f"{label} must hold real numbers, but {array and array.reason}")
    array.label = label
    return array


def _typed(result: Floats, *inputs: LazyArray) -> Array:
    return narrow(result, result_type(array.dtype for array in inputs))


def _cross(layer: statistics.LayerSamples) -> Floats:
    if not layer.samples:
        return np.zeros((layer.groups, layer.group_out, layer.group_in))
    return run_here(layer.cross_tasks()).terms[0] / layer.samples
