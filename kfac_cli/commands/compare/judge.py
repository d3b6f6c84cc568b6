"""Decides whether each pair of arrays agrees, and by what tolerance."""

from functools import partial
from typing import NamedTuple

from kfac_cli.commands.compare.context import Contexts
from kfac_cli.commands.compare.derived import DerivedArrays
from kfac_cli.commands.compare.options import CompareOptions
from kfac_cli.commands.compare.registry import diagnose
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot, readable
from kfac_cli.numerics.differences.comparison import Agreement, Comparison, Tolerance
from kfac_cli.numerics.differences.reshaped import Reshaped
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.pairing import Match


class Outcome(NamedTuple):
    """The verdict on one name. Where a side lacks the array, it and `tolerance` are None."""

    name: str
    actual: Entry | None
    expected: Entry | None
    agreement: Agreement
    tolerance: Tolerance | None = None

    def without_hint(self) -> "Outcome":
        """Return this outcome with no hint and no cause."""
        return self._replace(agreement=self.agreement._replace(hint=None, cause=None))


class Judge:
    """Judges the pairs of arrays of two sources."""

    def __init__(
        self, actual: Snapshot, expected: Snapshot, options: CompareOptions, workers: Workers
    ) -> None:
        self._options = options
        self._workers = workers
        self._derived = DerivedArrays([actual, expected])
        self.contexts = Contexts(actual, expected)

    def outcome(self, match: Match) -> Outcome:
        """Return the verdict on `match`. Raise KfacError if one of its arrays cannot be read."""
        actual = readable(match.left) if match.left else None
        expected = readable(match.right) if match.right else None
        if actual is None:
            return Outcome(match.name, actual, expected, Agreement("missing"))
        if expected is None:
            return Outcome(match.name, actual, expected, Agreement("extra"))
        options = self._options
        tolerance = self._tolerance(actual, expected)
        comparison = Comparison(
            tolerance, options.equal_nan, options.up_to_scale, self._workers.total
        )
        agreement = self._derived.diagnose(actual, expected, comparison)
        if agreement is None:
            context = partial(self.contexts.of, actual, expected)
            values = actual.array
            shape = expected.array.shape
            if options.reshape and values.shape != shape and values.size == expected.array.size:
                values = Reshaped(values, shape)
            agreement = diagnose(values, expected.array, comparison, context)
        return Outcome(match.name, actual, expected, agreement, tolerance)

    def _tolerance(self, actual: Entry, expected: Entry) -> Tolerance:
        dtypes = [actual.array.dtype, expected.array.dtype]
        if self._options.precision:
            dtypes = [self._options.precision]
        return Tolerance.choose(self._options.atol, self._options.rtol, dtypes)
