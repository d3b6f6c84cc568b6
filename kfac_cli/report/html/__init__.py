"""A report as one HTML page that needs no network. Its markup, style and script lie beside this."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from kfac_cli.report.content import Report
from kfac_cli.report.data import skipped_lines
from kfac_cli.text import plain

# Findings past this many are folded away, so that the map stays near the top.
OPEN = 5


def page(report: Report) -> str:
    def text(name: str) -> str:
        return files(__name__).joinpath(name).read_text(encoding="utf-8")

    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["plain"] = plain
    story, chart = report.run is not None, report.chart
    lines = (
        [*report.heading, *report.summary] if story else [*report.summary[::-1], *report.heading]
    )
    blamed = sorted((f for f in report.findings if f.name), key=lambda f: f.severity)
    data = chart and {
        "axis": chart.axis,
        "columns": chart.columns,
        "lanes": [x._asdict() for x in chart.lanes],
    }
    return environment.from_string(text("page.html")).render(
        report=report,
        lines=lines,
        open=OPEN,
        first=next((f.layer or f.name for f in blamed), ""),
        notes=[*map(str, report.layouts), *report.messages("warning"), *report.messages("note")],
        skipped=skipped_lines(report),
        data=_short(data),
        style=text("page.css"),
        script=text("page.js"),
    )


def _short(value: Any) -> Any:
    """Four digits are all that the page shows, and JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _short(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_short(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if abs(value) < 1e308 else str(value)
    return plain(value) if isinstance(value, str) else value
