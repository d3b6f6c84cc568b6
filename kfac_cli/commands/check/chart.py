"""What the HTML page shows of `check`: each layer's state, and its factors' eigenvalues."""

import math
from collections import defaultdict
from collections.abc import Sequence

from kfac_cli.commands.check.subjects import Case, CorrectedCase, FactorCase, MatrixCase
from kfac_cli.numerics.norms import ratio
from kfac_cli.report.chart import Chart, Lane, Span
from kfac_cli.report.content import Finding, Row
from kfac_cli.text import natural


def check_chart(cases: Sequence[Case], rows: list[Row], findings: list[Finding]) -> Chart:
    """A column for each source."""
    columns = {source: i for i, source in enumerate(dict.fromkeys(row["source"] for row in rows))}
    listed, lanes = {(row["source"], row["name"]) for row in rows}, dict[str, Lane]()
    against = defaultdict[tuple[str, str], list[Finding]](list)
    for finding in findings:
        for key in finding.arrays:
            against[key].append(finding)
    for case in cases:
        if (case.source, case.name) not in listed and not isinstance(case, CorrectedCase):
            continue
        title, at = (
            case.layer or (case.block.name if case.block else case.name),
            columns[case.source],
        )
        lane = lanes.setdefault(title, Lane.empty(title, len(columns)))
        lane.scores[at] = lane.scores[at] or 0.0
        for finding in against[case.source, case.name]:
            lane.mark(at, finding.severity, finding.rule)
        if isinstance(case, MatrixCase) and (ends := case.measured.extremes):
            within = case.within if isinstance(case, FactorCase) else None
            shift = within.shifts[case is within.g] if within else case.damping
            # Under exact damping or EK-FAC, nothing is added to a factor itself.
            shift = (
                0.0
                if isinstance(case, FactorCase) and case.judged_as_layer and not within
                else shift
            )
            name = f"{case.source}:{case.name}" if len(columns) > 1 else case.name
            floor = case.measured.profile.floor
            lane.spans.append(
                Span(
                    name + " (EK-FAC)" * isinstance(case, CorrectedCase),
                    *ends,
                    shift or None,
                    floor,
                )
            )
            if within and within.shifts.product and case is within.g:
                low, high = (
                    x or 0.0 for x in within.product.damped(within.shifts._replace(product=0.0))[2:]
                )
                lane.spans.append(
                    Span(
                        f"{within.name}: G (x) A",
                        low,
                        high,
                        within.shifts.product,
                        within.product.floor,
                    )
                )
            # How much of the way down to the noise floor its spectrum reaches.
            reach = ratio(ends[1], max(ends[0] + case.damping, floor))
            if reach > 1 and ends[1] > floor > 0:
                lane.scores[at] = max(
                    lane.scores[at] or 0.0, math.log(reach) / math.log(ends[1] / floor)
                )
    return Chart("source", [*columns], sorted(lanes.values(), key=lambda lane: natural(lane.title)))
