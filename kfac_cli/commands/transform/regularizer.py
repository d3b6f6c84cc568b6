"""Regularises the arrays of a source one at a time, so that a dump need not fit in memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from kfac_cli.commands.transform.options import RegularizeOptions
from kfac_cli.errors import InvalidParameterError
from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Array
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Text
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY
from kfac_cli.numerics.spectra.regularization import Bounds, Regularized, regularize
from kfac_cli.numerics.survey import survey
from kfac_cli.output.writer import small_values, written_type
from kfac_cli.report.content import Row
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.factors import Factor
from kfac_cli.spelling import option
from kfac_cli.text import some


class Regularizer:
    """Makes the new values as they are written, and keeps what the report says of them."""

    def __init__(
        self, shifts: Mapping[Factor, float], bounds: Bounds, options: RegularizeOptions
    ) -> None:
        """`shifts` has every factor to regularise, and what is added to its diagonal."""
        self._shifts = shifts
        self._bounds = bounds
        self._options = options
        self.rows: list[Row] = []
        self.warnings: list[Remark] = []
        self.weights: list[str] = []  # the names of what was left alone, as probably a weight
        self.not_definite: list[str] = []  # and of what the damping did not make invertible
        self.shown: dict[str, list[list[float]]] = {}  # the values of a lone, small result

    def results(self, items: Iterable[Entry | Text]) -> Iterator[tuple[Entry | Text, Array | None]]:
        """Yield each of `items` with its new values, or with None if it stays as it is."""
        by_array: defaultdict[str, list[Factor]] = defaultdict(list)
        for factor in self._shifts:
            by_array[factor.entry.whole.name].append(factor)
        for item in items:
            values = None
            if item.name in by_array:
                values = self._array(by_array[item.name])
            if values is not None and len(self._shifts) == 1:
                self.shown = small_values({item.name: values})
            yield item, values
        if not self.rows:
            source = next(iter(self._shifts)).entry.source
            raise InvalidParameterError(
                f"{source} has no factors: {some(self.weights)} are named as weights or far from "
                "symmetric. Name one as FILE:NAME to regularise it anyway."
            )

    def _array(self, factors: list[Factor]) -> Array | None:
        """Return the new matrix or stack that holds `factors`, or None if it is a weight."""
        first = factors[0]
        whole = first.entry.whole
        dtype = written_type(self._options, [whole.array])
        if first.layer.is_weight:
            self.weights.append(whole.name)
            return None
        if not first.entry.stack:
            return self._matrix(first, dtype)
        if first.layer.presumed and survey(whole.array).asymmetry > WEIGHT_ASYMMETRY:
            self.weights.append(whole.name)
            return None
        require_matrix(whole.array.label, whole.array.shape, copies=2)
        stack = np.array(whole.array.read(), dtype=dtype)
        for factor in factors:
            values = self._matrix(factor, dtype)
            if values is not None:
                stack[factor.entry.index] = values
        return stack

    def _matrix(self, factor: Factor, dtype: str) -> Array | None:
        """Return one regularised factor in `dtype` and record its row, or None for a weight."""
        entry = factor.entry
        shift = self._shifts[factor]
        precision = self._options.precision
        new = regularize(entry.array, self._bounds, shift, dtype, precision, factor.layer.presumed)
        if new is None:
            self.weights.append(entry.name)
            return None
        self.warnings += _on_rounding(entry, new, shift, dtype)
        if shift and not new.after.invertible:
            self.not_definite.append(entry.name)
        self.rows.append(
            {
                "name": entry.name,
                "condition_before": new.before.condition,
                "condition_after": new.after.condition,
                "min_eigenvalue": new.after.low,
                "max_eigenvalue": new.after.high,
                "relative_change": new.relative_change,
            }
        )
        return new.matrix


def _on_rounding(entry: Entry, new: Regularized, shift: float, dtype: str) -> list[Remark]:
    """Return a warning for each way in which `dtype` is too coarse for what was asked."""
    problems = []
    if new.overshot is not None:
        raised = f"raised the floor from {new.overshot:.3g} to {new.after.low:.3g}"
        problems.append(f"the margin for {dtype} rounding {raised}.")
    if shift and not new.relative_change and entry.array.dtype == dtype:
        problems.append(f"the damping is lost in {dtype} rounding.")
    remedy = f" Use {option('dtype', 'float64')}." if dtype == "float32" else ""
    return [Message("warning", f"{entry.name}: {problem}{remedy}") for problem in problems]
