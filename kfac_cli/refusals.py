"""The errors that show only in the middle of a computation, whichever command runs it.

The numerics give the facts, and each function here returns the error that words them.
"""

from typing import Protocol

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.spelling import option
from kfac_cli.text import count, dims

# How a message names an array that was computed and has no name of its own.
RESULT = "the result"


class NonFiniteCount(Protocol):
    """How many entries are NaN or Inf, how many of those are NaN, and where the first one is."""

    total: int
    nans: int
    first: tuple[int, ...] | None


def describe_bad_values(bad: NonFiniteCount) -> str:
    """Return a phrase such as "3 non-finite values (1 NaN, 2 Inf), the first at index [0, 4]"."""
    kinds = {"NaN": bad.nans, "Inf": bad.total - bad.nans}
    by_kind = ", ".join(f"{number} {kind}" for kind, number in kinds.items() if number)
    phrase = f"{count(bad.total, 'non-finite value')} ({by_kind})"
    if not bad.first:  # a scalar has no index
        return phrase
    return f"{phrase}, the first at index {list(bad.first)}"


def describe_asymmetry(label: str, asymmetry: float) -> str:
    """Return why the matrix `label`, with this ||M - M^T|| / ||M||, cannot serve as a factor."""
    return (
        f"{label} is not symmetric (||M - M^T|| / ||M|| = {asymmetry:.3g}), so it is no factor. "
        f"If it was widened before saving give {option('precision')}, or else use `kfac matrix "
        "symmetrize`."
    )


def not_finite(label: str, bad: NonFiniteCount) -> InvalidParameterError:
    """Return the error for an input that holds NaN or Inf."""
    return InvalidParameterError(
        f"{label} holds {describe_bad_values(bad)}. Any result from it would be NaN; "
        "use a dump from before the values went bad."
    )


def not_symmetric(label: str, asymmetry: float) -> InvalidParameterError:
    """Return the error for a factor whose asymmetry is more than rounding."""
    return InvalidParameterError(describe_asymmetry(label, asymmetry))


def cannot_be_damped(label: str, shape: tuple[int, ...]) -> DimensionMismatchError:
    """Return the error for a damping on a matrix that is not square."""
    return DimensionMismatchError(
        f"{label} is {dims(shape)}, and only a square matrix can be damped. "
        f"Leave out {option('damping')}."
    )


def norm_overflows(label: str) -> InvalidParameterError:
    """Return the error for finite entries whose norm is past float64's range."""
    return InvalidParameterError(f"the norm of {label} overflows float64. Scale it down.")


def overflows_float64(label: str) -> InvalidParameterError:
    """Return the error for a result that is not finite, though its inputs were."""
    return InvalidParameterError(f"{label} overflows float64. Scale the inputs down.")


def outside_float32(label: str, largest_entry: float) -> InvalidParameterError:
    """Return the error for a result that is too large or too small to be written in float32."""
    verb = "overflows" if largest_entry > 1 else "underflows"
    return InvalidParameterError(
        f"{label} {verb} float32: its largest entry is {largest_entry:.3g}. "
        f"Use {option('dtype', 'float64')}."
    )


def update_underflows() -> InvalidParameterError:
    """Return the error for a preconditioned gradient that is too small for float64."""
    return InvalidParameterError(
        "the update underflows float64. Scale the factors down, or the gradient up."
    )


def mean_out_of_range(mean_a: float, mean_g: float) -> InvalidParameterError:
    """Return the error for a relative damping on a layer whose mean float64 cannot hold."""
    return InvalidParameterError(
        f"the mean eigenvalue of G (x) A, {mean_g:.3g} * {mean_a:.3g}, is out of float64's "
        f"range, so {option('relative_damping')} has no value. Rescale the factors."
    )


def no_number_between(low: float, high: float, dtype: str) -> InvalidParameterError:
    """Return the error for bounds so close that no number of `dtype` keeps both."""
    return InvalidParameterError(
        f"no {dtype} number lies between {low!r} and {high!r}. Use {option('dtype', 'float64')}."
    )


def no_positive_eigenvalue(label: str) -> InvalidParameterError:
    """Return the error for a bound on the condition of a matrix with nothing to measure it from."""
    return InvalidParameterError(
        f"{label} has no positive eigenvalue, so {option('max_condition')} cannot set a floor. "
        f"Add a positive {option('min_eigenvalue')} or {option('damping')}."
    )
