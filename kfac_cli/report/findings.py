"""The table of `check`: findings that share a rule and its advice are shown as one group."""

from collections import defaultdict

from kfac_cli.report.content import Finding, Report
from kfac_cli.report.terminal import STYLES, Page
from kfac_cli.text import some

# How many of a group's findings are shown with their evidence.
DETAILED = {"error": 8, "warning": 3}


def write_findings(page: Page, report: Report) -> None:
    """Write the findings in groups, each with its advice once."""
    groups = defaultdict(list)
    for finding in report.findings:
        groups[finding.severity, finding.rule, finding.advice].append(finding)
    sources = {row["source"] for row in report.rows}
    for findings in groups.values():
        _write_group(page, findings, name_sources=len(sources) > 1)


def _write_group(page: Page, findings: list[Finding], name_sources: bool) -> None:
    """Write the first few of `findings` with their evidence, and only name the rest."""

    def name(finding: Finding) -> str:
        return f"{finding.source}:{finding.title}" if name_sources else finding.title

    first = findings[0]
    repeats = f" ({len(findings)})" if len(findings) > 1 else ""
    page.line()
    page.line((first.severity, STYLES[first.severity]), " ", (first.rule, "bold"), repeats)
    detailed = DETAILED[first.severity]
    if len(findings) <= detailed + 1:
        # Naming one more would take a line too.
        detailed = len(findings)
    for finding in findings[:detailed]:
        page.paragraph(f"{name(finding)}: {finding.evidence}", indent="  ", hang="  ")
    if rest := findings[detailed:]:
        page.paragraph(f"also {some(map(name, rest), 2 * detailed)}", indent="  ", hang="  ")
    page.paragraph(first.advice, "dim", indent="  ")
