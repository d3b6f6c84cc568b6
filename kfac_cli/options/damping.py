"""A Damping as the two options that give one, and as words in a report."""

from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.model.damping import Damping
from kfac_cli.spelling import option


def damping_from(damping: float | None, relative_damping: float | None) -> Damping | None:
    """Return the Damping that one of the two options gives, or None if neither is given."""
    require_range("damping", damping, 0)
    require_range("relative_damping", relative_damping, 0)
    if damping is not None and relative_damping is not None:
        raise InvalidParameterError(
            f"give {option('damping')} or {option('relative_damping')}, not both."
        )
    if relative_damping is not None:
        return Damping(relative_damping, relative=True)
    return None if damping is None else Damping(damping)


def as_parameters(damping: Damping | None) -> dict[str, float | None]:
    """Return `damping` as keys of a result's `parameters`."""
    if damping is None:
        return {"damping": None}
    if damping.relative:
        return {"damping": None, "relative_damping": damping.amount}
    return {"damping": damping.amount}


def as_option(damping: Damping, with_value: bool = True) -> str:
    """Return the option that gives `damping`, for a message."""
    name = "relative_damping" if damping.relative else "damping"
    return option(name, float(damping.amount) if with_value else None)


def worded(damping: Damping) -> str:
    """Return L as it stands in a formula: `0.001`, or `0.1 * mean eigenvalue`."""
    if damping.relative:
        return f"{damping.amount:g} * mean eigenvalue"
    return f"{damping.amount:g}"
