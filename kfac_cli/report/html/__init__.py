"""A report as one HTML page that needs no network. Its markup, style and script lie beside this."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from kfac_cli.report.chart import Chart
from kfac_cli.report.content import Report
from kfac_cli.report.data import skipped_lines
from kfac_cli.text import plain

# Findings past this many are folded away, so that the map stays near the top.
OPEN_FINDINGS = 5
# A float above this could round up to Inf when it is cut to four digits.
LARGEST_NUMBER = 1e308


def page(report: Report) -> str:
    """Return the whole page for a report of `check` or `history`."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["plain"] = plain
    return environment.from_string(_resource("page.html")).render(
        report=report,
        lines=_opening_lines(report),
        open=OPEN_FINDINGS,
        first=_first_layer(report),
        notes=[*map(str, report.layouts), *report.messages("warning"), *report.messages("note")],
        skipped=skipped_lines(report),
        data=_chart_data(report.chart) if report.chart else None,
        style=_resource("page.css"),
        script=_resource("page.js"),
    )


def _resource(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _opening_lines(report: Report) -> list[str]:
    """Return the heading and summary, verdict first. That heads a `history` and ends a `check`."""
    if report.run is not None:
        return [*report.heading, *report.caveats, *report.summary]
    return [*reversed(report.summary), *report.caveats, *report.heading]


def _first_layer(report: Report) -> str:
    """Return the layer that the page opens on: the first with an error, or else with a warning."""
    for severity in ("error", "warning"):
        for finding in report.findings:
            if finding.severity == severity and finding.name:
                return finding.layer or finding.name
    return ""


def _chart_data(chart: Chart) -> Any:
    """Return the chart as the page's script reads it."""
    lanes = [lane._asdict() for lane in chart.lanes]
    return _compact({"axis": chart.axis, "columns": chart.columns, "lanes": lanes})


def _compact(value: Any) -> Any:
    """Return `value` for JSON, with the four digits that the page shows, and NaN or Inf as text."""
    if isinstance(value, dict):
        return {key: _compact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_compact(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if abs(value) < LARGEST_NUMBER else str(value)
    return plain(value) if isinstance(value, str) else value
