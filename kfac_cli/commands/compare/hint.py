"""What a hint is. To add one, write a subclass in a module of `hints/`."""

from collections.abc import Callable

from kfac_cli.commands.compare.pair import ArrayPair
from kfac_cli.rules.explained import Explained


class Hint(Explained):
    """One way in which two arrays can differ. The first by `order` that fits is reported."""

    def cause(self, pair: ArrayPair) -> str | None:
        """Return None unless this hint explains the whole difference of `pair`.

        If it does, return a sentence on the usual cause, or "" where none can be named.
        """
        raise NotImplementedError


class MatrixHint(Hint):
    """A hint for two matrices of one shape. It fits stacks if it fits each member that differs."""

    def cause(self, pair: ArrayPair) -> str | None:
        return for_each_matrix(pair, self.matrix_cause)

    def matrix_cause(self, pair: ArrayPair) -> str | None:
        """Return the same as `cause`, for two matrices [m, n] that can be held in memory."""
        raise NotImplementedError


def for_each_matrix(pair: ArrayPair, find_cause: Callable[[ArrayPair], str | None]) -> str | None:
    """Return the cause in two matrices or stacks, if every matrix that differs has one."""
    if pair.actual.ndim < 2 or not pair.alike:
        return None
    causes = []
    for member in pair.differing_matrices:
        cause = find_cause(member) if member.alike else None
        if cause is None:
            return None
        causes.append(cause)
    if len(set(causes)) > 1:
        return f"in the first member that differs, {causes[0]}"
    return causes[0] if causes else None
