"""A report as one HTML page that needs no network. Its markup, style and script lie beside this."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from kfac_cli.report.content import Report
from kfac_cli.report.data import skipped_lines
from kfac_cli.report.html.data import script_data
from kfac_cli.report.html.wording import findings_of, readable, verdict_of
from kfac_cli.text import some

# Findings past this many are folded away, so that the map stays near the top.
OPEN_FINDINGS = 4
# The changed settings that are listed in words. The plot marks them all.
LISTED_CHANGES = 6
# The files of `script/`, which are joined in this order. Each uses only those before it.
SCRIPTS = "dom", "scales", "axis", "marks", "plots", "ranges", "detail", "map", "filter", "start"


def page(report: Report) -> str:
    """Return the whole page for `report`."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["readable"] = readable
    # A layer's curves are drawn in the order in which they are given.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    findings = findings_of(report)
    return environment.from_string(_resource("page.html")).render(
        report=report,
        verdict=verdict_of(report),
        findings=findings[:OPEN_FINDINGS],
        folded=findings[OPEN_FINDINGS:],
        changes=some(report.run.changes, LISTED_CHANGES) if report.run else "",
        notes=[*report.messages("note"), *map(str, report.layouts)],
        skipped=skipped_lines(report),
        data=script_data(report, report.chart) if report.chart else None,
        style=_resource("page.css"),
        script="\n".join(_resource(f"script/{name}.js") for name in SCRIPTS),
    )


def _resource(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
