"""A damping that is given as a share of the mean eigenvalue."""

from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.spelling import option


class Relative(float):
    """R, for L = R * mean eigenvalue. It goes wherever a damping does, until that mean is known."""


def absolute(damping: float, mean: float) -> float:
    return float(damping) * max(mean, 0.0) if isinstance(damping, Relative) else damping


def either(damping: float | None, relative_damping: float | None) -> float | None:
    """The one of the two options that was given."""
    require_range("damping", damping, 0)
    require_range("relative_damping", relative_damping, 0)
    if relative_damping is None:
        return damping
    if damping is not None:
        raise InvalidParameterError(
            f"give {option('damping')} or {option('relative_damping')}, not both."
        )
    return Relative(relative_damping)


def as_parameters(damping: float | None) -> dict[str, float | None]:
    if isinstance(damping, Relative):
        return {"damping": None, "relative_damping": float(damping)}
    return {"damping": damping}


def as_option(damping: float, with_value: bool = True) -> str:
    """Return the option that gives `damping`, for a message."""
    name = "relative_damping" if isinstance(damping, Relative) else "damping"
    return option(name, float(damping) if with_value else None)


def worded(damping: float) -> str:
    return f"{damping:g} * mean eigenvalue" if isinstance(damping, Relative) else f"{damping:g}"
