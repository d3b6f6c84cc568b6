"""What the HTML page shows of `check`: each array's status, and each factor's eigenvalues."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kfac_cli.commands.check.subjects import (
    Case,
    CorrectedCase,
    FactorCase,
    LayerCase,
    MatrixCase,
    ParameterCase,
    StackCase,
)
from kfac_cli.numerics.norms import ratio
from kfac_cli.report.chart import Cell, Chart, Lane, Part, Span
from kfac_cli.report.content import Finding, Row, RowKey
from kfac_cli.text import natural

# These have no row of their own, though one may share its name with a row.
GROUPS = LayerCase | StackCase | ParameterCase | CorrectedCase


def check_chart(cases: Sequence[Case], rows: Sequence[Row], findings: Sequence[Finding]) -> Chart:
    """Return a chart with a column for each source, a lane for each layer and a part a row."""
    sources = list(dict.fromkeys(row["source"] for row in rows))
    listed = {(row["source"], row["name"]) for row in rows}
    by_title: defaultdict[str, list[Case]] = defaultdict(list)
    for case in cases:
        has_row = case.key in listed and not isinstance(case, GROUPS)
        if has_row or (isinstance(case, CorrectedCase) and case.source in sources):
            title = case.model_name or (case.layer.name if case.layer else case.name)
            by_title[title].append(case)
    drafter = _Drafter(sources, findings)
    lanes = [drafter.lane(title, by_title[title]) for title in sorted(by_title, key=natural)]
    return Chart("source", "array", sources, lanes)


class _Drafter:
    """Makes the lanes of one report."""

    def __init__(self, sources: Sequence[str], findings: Sequence[Finding]) -> None:
        self.columns = {source: column for column, source in enumerate(sources)}
        # The findings that count against each row, and those that name each array or layer.
        self.against: defaultdict[RowKey, list[int]] = defaultdict(list)
        self.naming: defaultdict[RowKey, list[int]] = defaultdict(list)
        for index, finding in enumerate(findings):
            self.naming[finding.source, finding.name].append(index)
            for key in finding.arrays:
                self.against[key].append(index)

    def lane(self, title: str, cases: Sequence[Case]) -> Lane:
        """Return the lane of one layer, from the cases of its arrays in every source."""
        scores: list[float | None] = [None] * len(self.columns)
        parts: list[Part] = []
        for case in cases:
            column = self.columns[case.source]
            scores[column] = max(scores[column] or 0.0, _reach(case))
            parts += self._parts(case, column)
        cells = {Cell(part.column, index) for part in parts for index in part.findings}
        aliases = list(dict.fromkeys(case.name for case in cases))
        arrays = sum(not isinstance(case, CorrectedCase) for case in cases)
        return Lane(title, aliases, arrays, scores, sorted(cells), {}, parts)

    def _parts(self, case: Case, column: int) -> Iterator[Part]:
        """Yield the part for `case`. After a G under exact damping comes one for G (x) A."""
        if isinstance(case, CorrectedCase):
            yield Part(f"{case.name} (EK-FAC)", column, self.naming[case.key], _span(case))
            return
        findings = self.against[case.key]
        if not isinstance(case, MatrixCase):
            yield Part(case.name, column, findings)
            return
        yield Part(case.name, column, findings, _span(case), _why_no_span(case))
        layer = case.within if isinstance(case, FactorCase) else None
        if layer and layer.shifts.product and case is layer.g:
            name = f"{layer.name}: G (x) A"
            yield Part(name, column, self.naming[layer.key], _product_span(layer))


def _span(case: MatrixCase) -> Span | None:
    if not case.measured.extremes:
        return None
    low, high = case.measured.extremes
    is_bound = case.measured.inner is not None
    return Span(low, high, _own_shift(case) or None, case.measured.negative_floor, is_bound)


def _product_span(layer: LayerCase) -> Span:
    product = layer.product.damped(layer.shifts._replace(product=0.0))
    is_bound = any(side.measured.inner for side in layer.sides)
    low = product.low or 0.0
    high = product.high or 0.0
    return Span(low, high, layer.shifts.product, layer.product.floor, is_bound)


def _why_no_span(case: MatrixCase) -> str:
    if case.measured.extremes:
        return ""
    if case.profile.bad.total:
        return "It holds NaN or Inf, so it has no eigenvalues."
    if case.measured.singular_values is not None:
        return "It is not symmetric, so its eigenvalues are not drawn."
    return "Its eigenvalues were not computed."


def _own_shift(case: MatrixCase) -> float:
    """Return what is added to the matrix itself. Under exact damping or EK-FAC a factor gets 0."""
    if isinstance(case, FactorCase) and case.within:
        return case.within.shifts.g if case is case.within.g else case.within.shifts.a
    return case.damping if case.is_inverted else 0.0


def _reach(case: Case) -> float:
    """Return how far a damped spectrum reaches down to the noise floor, from 0 to 1 by logs.

    It is 0 for anything whose eigenvalues are not known.
    """
    if not isinstance(case, MatrixCase) or not case.measured.extremes or case.measured.inner:
        return 0.0
    low, high = case.measured.extremes
    floor = case.profile.floor
    width = ratio(high, max(low + case.damping, floor))
    if width > 1 and high > floor > 0:
        return math.log(width) / math.log(high / floor)
    return 0.0
