"""Typed errors. Each message names the file at fault, the cause and the remedy."""

import math
from typing import Any

from kfac_cli.spelling import as_keywords, option


class KfacError(Exception):
    """Trouble that the user can act on. The command line prints it and exits 2."""

    # The result for the sources that were fine, where a call was given several.
    partial: Any = None

    @property
    def text(self) -> str:
        """The message with its options still marked, for `spelling` to spell."""
        return super().__str__()

    def __str__(self) -> str:
        return as_keywords(self.text)


class DimensionMismatchError(KfacError, ValueError):
    """An array's shape does not fit the operation or the other arrays."""


class InvalidParameterError(KfacError, ValueError):
    """An option is out of range, or an array holds values that the operation cannot use."""


class SourceError(KfacError):
    """A source is missing, damaged, or in a format that kfac does not read."""


class NothingFoundError(SourceError):
    """A source holds nothing that the command works on, or nothing that was selected."""


class LimitError(KfacError):
    """An input or a result is past a documented limit, or does not fit in memory."""


class OutputError(KfacError):
    """A result could not be written. What was at the destination is untouched."""


class WorkerError(KfacError):
    """A cluster or a worker process could not do the work."""


def require_range(
    name: str, value: float | None, low: float = -math.inf, high: float = math.inf
) -> None:
    """Refuse an option that is given but is not a finite number in [low, high]."""
    if value is None or (math.isfinite(value) and low <= value <= high):
        return
    if math.isfinite(high):
        wanted = f"a number from {low:g} to {high:g}"
    elif low == 0:
        wanted = "a finite number that is not negative"
    else:
        wanted = "a finite number" + (f" of at least {low:g}" if math.isfinite(low) else "")
    raise InvalidParameterError(f"{option(name)} must be {wanted}, not {value:g}.")
