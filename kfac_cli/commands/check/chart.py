"""What the HTML page shows of `check`: each layer's state, and its factors' eigenvalues."""

import math
from collections.abc import Iterator, Sequence

from kfac_cli.commands.check.subjects import Case, CorrectedCase, FactorCase, MatrixCase
from kfac_cli.numerics.norms import ratio
from kfac_cli.report.chart import Chart, Lane, Span
from kfac_cli.report.content import Finding, Row, by_row
from kfac_cli.text import natural


def check_chart(cases: Sequence[Case], rows: Sequence[Row], findings: Sequence[Finding]) -> Chart:
    """Return a chart with a column for each source, and a lane for each layer."""
    sources = list(dict.fromkeys(row["source"] for row in rows))
    listed = {(row["source"], row["name"]) for row in rows}
    against = by_row(findings)
    lanes: dict[str, Lane] = {}
    for case in cases:
        if case.key not in listed and not isinstance(case, CorrectedCase):
            continue
        title = case.model_name or (case.layer.name if case.layer else case.name)
        lane = lanes.setdefault(title, Lane.empty(title, len(sources)))
        column = sources.index(case.source)
        for finding in against[case.key]:
            lane.mark(column, finding.severity, finding.rule)
        score = 0.0
        if isinstance(case, MatrixCase):
            lane.spans.extend(_spans(case, with_source=len(sources) > 1))
            score = _reach(case)
        lane.scores[column] = max(lane.scores[column] or 0.0, score)
    return Chart("source", sources, sorted(lanes.values(), key=lambda lane: natural(lane.title)))


def _spans(case: MatrixCase, with_source: bool) -> Iterator[Span]:
    """Yield its range of eigenvalues. After a G under exact damping comes that of G (x) A."""
    if not case.measured.extremes:
        return
    name = f"{case.source}:{case.name}" if with_source else case.name
    if isinstance(case, CorrectedCase):
        name += " (EK-FAC)"
    low, high = case.measured.extremes
    yield Span(name, low, high, _own_shift(case) or None, case.profile.floor)
    layer = case.within if isinstance(case, FactorCase) else None
    if layer and layer.shifts.product and case is layer.g:
        product = layer.product.damped(layer.shifts._replace(product=0.0))
        low, high = product.low or 0.0, product.high or 0.0
        yield Span(f"{layer.name}: G (x) A", low, high, layer.shifts.product, layer.product.floor)


def _own_shift(case: MatrixCase) -> float:
    """Return what is added to the matrix itself. Under exact damping or EK-FAC a factor gets 0."""
    if isinstance(case, FactorCase) and case.within:
        return case.within.shifts.g if case is case.within.g else case.within.shifts.a
    return case.damping if case.is_inverted else 0.0


def _reach(case: MatrixCase) -> float:
    """Return how far its damped spectrum reaches down to the noise floor, from 0 to 1 by logs."""
    if not case.measured.extremes:
        return 0.0
    low, high = case.measured.extremes
    floor = case.profile.floor
    width = ratio(high, max(low + case.damping, floor))
    if width > 1 and high > floor > 0:
        return math.log(width) / math.log(high / floor)
    return 0.0
