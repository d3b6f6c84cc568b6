"""The data that the page's script draws, in the types of strict JSON."""

import math
from typing import Any

from kfac_cli.report.chart import Chart
from kfac_cli.report.content import Report
from kfac_cli.report.html.wording import findings_of, readable

# Numbers are rounded here and nowhere else. The script shows every digit that it gets.
DIGITS = 6
# A bar has a few heights only.
SCORE_DECIMALS = 2


def script_data(report: Report, chart: Chart) -> Any:
    """Return the chart with the findings that it refers to, and a run's verdict and changes."""
    listed = findings_of(report)
    findings = [
        {
            "rule": finding.rule,
            "severity": finding.severity,
            "layer": finding.layer or finding.name,
            "evidence": finding.evidence,
            "names": [place, finding.title, finding.name],
        }
        for _, finding, place in sorted(listed, key=lambda item: item.number)
    ]
    lanes = []
    for lane in chart.lanes:
        scores = [None if x is None else round(x, SCORE_DECIMALS) for x in lane.scores]
        lanes.append(lane._replace(scores=scores))
    run = report.run
    content = chart._replace(lanes=lanes)._asdict() | {
        "findings": findings,
        "ranking": [item.number for item in listed],
        "firstBad": run.first_bad if run else None,
        "lastGood": run.last_good if run else None,
        "changes": [{"step": x.step, "text": str(x)} for x in run.changes] if run else [],
    }
    return _as_json(content)


def _as_json(value: Any) -> Any:
    """Return `value` with named tuples as objects, floats rounded, and NaN or Inf as words."""
    if isinstance(value, float):
        return _number(value)
    if isinstance(value, str):
        return readable(value)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value


def _number(value: float) -> float | str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return float(f"{value:.{DIGITS}g}")
