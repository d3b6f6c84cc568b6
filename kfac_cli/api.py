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
from kfac_cli.commands.transform.operands import acted_on, require_bounds, require_shape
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


def _errors_name(**arguments_by_option: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that makes a function's errors name its own arguments.

    Each keyword is a command's option, and its value the function's argument that stands for it.
    """
    # No function takes a `dtype`: its result is as wide as its inputs.
    instead = {"dtype": "float64 inputs", **arguments_by_option}

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            try:
                return function(*arguments, **keywords)
            except KfacError as error:
                error.args = (as_keywords(error.text, instead),)
                raise

        return call

    return decorate


@_errors_name(kernel="kernel_size")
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
    """Return gradients^T @ patches / samples [out, in], or zeros when there are no samples.

    The arrays are [samples, in] and [samples, out], or any other pair that `kfac conv-stat` takes.
    """
    convolution = Convolution(kernel_size, stride, padding, dilation)
    arrays = _lazy(input_patches, "input_patches"), _lazy(output_gradients, "output_gradients")
    layer = statistics.LayerSamples([pair_up(*arrays, convolution, channel_axis)], 1, bias)
    (only_group,) = _cross_moment(layer)
    return _narrowed(only_group, *arrays)


@_errors_name(groups="num_groups")
def grouped_conv_kfac(
    input: ArrayLike, gradients: ArrayLike, num_groups: int, layout: str = "dense"
) -> Array:
    """Return gradients^T @ input / samples for each group of contiguous columns.

    `input` is [samples, in] and `gradients` [samples, out]. The `dense` layout is block-diagonal
    [out, in], and `weight` is [out, in / groups]. OptiRS returns the transpose of `dense`, which
    is `in-out` here. With no samples the result is zeros.
    """
    arrangement = choose(GroupLayout, "layout", layout)
    arrays = _lazy(input, "input"), _lazy(gradients, "gradients")
    layer = statistics.LayerSamples([pair_up(*arrays, Convolution())], num_groups)
    return _narrowed(statistics.arrange(_cross_moment(layer), arrangement), *arrays)


@_errors_name()
def batchnorm_statistics(
    input: ArrayLike, eps: float = 0.0, *, channel_axis: int | None = None
) -> tuple[Array, Array]:
    """Return each channel's mean, and its biased variance plus `eps`, both [channels].

    `input` is [samples, channels]. With no samples the mean is 0 and the variance 1.
    """
    require_range("eps", eps, 0)
    array = _lazy(input, "input")
    samples = channel_samples(array, channel_axis)
    if not array.size:
        mean = np.zeros(samples.features)
        variance = np.ones(samples.features)
        return _narrowed(mean, array), _narrowed(variance, array)
    moments = run_here(moment_tasks([samples]))
    variance = moments.squares / moments.count
    return _narrowed(moments.mean, array), _narrowed(variance + eps, array)


@_errors_name()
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
    """Return A = sum(a a^T) [in, in] and G = sum(g g^T) [out, out], divided as `normalize` says.

    `input` is a layer's input, such as [samples, in], and `gradients` the gradient of its output,
    such as [samples, out]. The keywords are the options of `kfac factors`. With `ekfac`, QA, QG
    and the corrected eigenvalues [out, in] follow. With several groups, all are stacks. With no
    samples, the factors are zeros.
    """
    require_grad_scale(grad_scale)
    kind = choose(Approximation, "approximation", approximation)
    method = Method(choose(Normalize, "normalize", normalize), grad_scale, kind, bool(ekfac))
    convolution = Convolution(
        kernel, stride, padding, dilation, spatial_dims, padding_mode, transposed, output_padding
    )
    arrays = _lazy(input, "input"), _lazy(gradients, "gradients")
    batch = pair_up(*arrays, convolution, channel_axis)
    if mask is not None:
        batch = batch.masked(_lazy(mask, "mask"))
    layer = statistics.LayerSamples([batch], groups, bias)
    if layer.samples:
        results = list(method.results(layer, run_here).values())
    else:
        results = _factors_of_nothing(layer, method)
    return tuple(_narrowed(result, *arrays) for result in results)


@_errors_name()
def precondition(
    gradient: ArrayLike,
    a: ArrayLike,
    g: ArrayLike | None = None,
    *,
    damping: float = 0.0,
    relative_damping: float | None = None,
    damping_mode: str = "factor",
    precision: str | None = None,
    transpose: bool = False,
) -> Array:
    """Return G^-1 @ gradient @ A^-1 under damping, in the shape of `gradient`.

    `gradient` is [out, in] or [out, c, kh, kw]; `a` and `g` are matrices, or stacks by group.
    A vector `a` is the diagonal of an Embedding's A. With no `g`, the square matrix `a` stands
    for the layer, and acts on the gradient's last axis, or on its first where only that fits.
    The keywords are the options of `kfac precondition`.
    """
    mode = choose(DampingMode, "damping_mode", damping_mode)
    rounding = None if precision is None else choose(FloatType, "precision", precision)
    # The default of 0 is no second damping beside a relative one.
    given = damping_from(damping or None, relative_damping) or NO_DAMPING
    if g is None:
        weight = _lazy(gradient, "gradient")
        matrix = _lazy(a, "a")
        require_shape(matrix, matrix.ndim == 2 and is_square(matrix.shape), "a square matrix")
        preconditioning.require_factor_mode(matrix, mode)
        acts = acted_on(weight, matrix, transpose)
        result = preconditioning.precondition_single(weight, matrix, acts, given, rounding)
        return _narrowed(result.update, weight, matrix)
    arrays = _lazy(gradient, "gradient"), _lazy(a, "a"), _lazy(g, "g")
    result = preconditioning.precondition(*arrays, given, mode, rounding, transpose)
    return _narrowed(result.update, *arrays)


@_errors_name()
def eigenvalue_regularization(matrix: ArrayLike, min_eigenvalue: float) -> Array:
    """Return the symmetric part of `matrix` [n, n], with no eigenvalue below `min_eigenvalue`."""
    bounds = Bounds(min_eigenvalue)
    array = _lazy(matrix, "matrix")
    require_bounds(bounds)
    require_shape(array, array.ndim == 2 and is_square(array.shape), "a square matrix")
    result = regularize(array, bounds, 0.0, result_type([array.dtype]))
    assert result is not None  # only `skip_weight` gives None
    if result.overshot is not None:
        reached = f"{result.overshot:.3g} to {result.after.low:.3g}"
        warnings.warn(f"the margin for rounding raised the floor from {reached}", stacklevel=2)
    return result.matrix


@_errors_name(min="min_val", max="max_val")
def clamp_eigenvalues(eigenvalues: ArrayLike, min_val: float, max_val: float) -> Array:
    """Return the vector `eigenvalues` [n], held within [min_val, max_val]."""
    array = _lazy(eigenvalues, "eigenvalues")
    return _narrowed(algebra.clamp(array, min_val, max_val, result_type([array.dtype])), array)


@_errors_name()
def condition_number_svd_approx(matrix: ArrayLike) -> float:
    """Return the exact 2-norm condition number of `matrix` [m, n].

    It is inf if the matrix is singular, and nan if it holds NaN or Inf.
    """
    array = _lazy(matrix, "matrix")
    require_shape(array, array.ndim == 2 and array.size > 0, "a matrix with entries")
    return measure(array).damped().condition


@_errors_name()
def matrices_approx_equal(a: ArrayLike, b: ArrayLike, tolerance: float) -> bool:
    """Return whether every |a - b| is at most `tolerance`. Unlike shapes, NaN or Inf give False."""
    require_range("tolerance", tolerance, 0)
    return Comparison(Tolerance(tolerance, 0.0)).judge(_lazy(a, "a"), _lazy(b, "b")).passed


@_errors_name()
def kronecker_product_approx(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the exact Kronecker product of `a` [m, n] and `b` [p, q], shaped [m p, n q]."""
    arrays = _lazy(a, "a"), _lazy(b, "b")
    return _narrowed(algebra.kron(*arrays), *arrays)


@_errors_name()
def exponential_moving_average(current_value: ArrayLike, new_value: ArrayLike, decay: float) -> Any:
    """Return decay * current_value + (1 - decay) * new_value, of scalars or of like arrays."""
    arrays = _lazy(current_value, "current_value"), _lazy(new_value, "new_value")
    average = algebra.moving_average(*arrays, decay)
    return _narrowed(average, *arrays) if average.ndim else float(average)


@_errors_name()
def trace(matrix: ArrayLike) -> float:
    """Return the sum of the main diagonal of `matrix` [m, n]."""
    array = _lazy(matrix, "matrix")
    require_shape(array, array.ndim == 2, "a 2-D matrix")
    return float(np.trace(array.read(), dtype=np.float64))


@_errors_name()
def frobenius_norm(matrix: ArrayLike) -> float:
    """Return the root of the sum of the squared entries, without overflow on the way."""
    return frobenius(_lazy(matrix, "matrix").read())


@_errors_name()
def diag_matrix(diagonal: ArrayLike) -> Array:
    """Return the [n, n] matrix with the vector `diagonal` [n] on its diagonal."""
    array = _lazy(diagonal, "diagonal")
    return _narrowed(algebra.diagonal(array), array)


@_errors_name()
def symmetrize(matrix: ArrayLike) -> Array:
    """Return (M + M^T) / 2 of `matrix` [n, n]."""
    array = _lazy(matrix, "matrix")
    return _narrowed(algebra.symmetric_part(array), array)


def _lazy(values: ArrayLike, label: str) -> LazyArray:
    """Return the argument `values` as the numerics take it. Errors call it `label`."""
    try:
        # As it is first, since NumPy may not convert a tensor, and would drop an array's mask.
        array = live_array(values)
        if array is None:
            array = live_array(np.asarray(values))
    except ValueError as error:
        raise DimensionMismatchError(f"{label} is not rectangular: {error}") from error
    assert array is not None  # every ndarray is recognised
    if not isinstance(array, LazyArray):
        raise InvalidParameterError(f"{label} must hold real numbers, but {array.reason}")
    array.label = label
    return array


def _narrowed(result: Floats, *inputs: LazyArray) -> Array:
    """Return `result` in float32 if every input is a float of at most 32 bits, or else as it is."""
    return narrow(result, result_type(array.dtype for array in inputs))


def _cross_moment(layer: statistics.LayerSamples) -> Floats:
    """Return gradients^T @ inputs / samples as [groups, out, in], or zeros for no samples."""
    if not layer.samples:
        return np.zeros((layer.groups, layer.group_out, layer.group_in))
    (total,) = run_here(layer.cross_tasks()).terms
    return total / layer.samples


def _factors_of_nothing(layer: statistics.LayerSamples, method: Method) -> list[Floats]:
    """Return what `kronecker_factors` gives for no samples: zeros, and identities as bases."""
    # This raises if `normalize` does not fit the shapes, as it would with samples.
    layer.divisors(method.normalize, method.reduce)
    inputs = layer.group_in
    outputs = layer.group_out
    results = [np.zeros((inputs, inputs)), np.zeros((outputs, outputs))]
    if method.ekfac:
        results += [np.eye(inputs), np.eye(outputs), np.zeros((outputs, inputs))]
    if layer.groups > 1:
        return [np.stack([result] * layer.groups) for result in results]
    return list(results)
