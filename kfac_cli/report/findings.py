"""The table of `check`: findings that share a rule and its advice are shown as one group."""

from kfac_cli.report.content import Finding, Report
from kfac_cli.report.terminal import STYLES, Page
from kfac_cli.text import some

# How many of a group's findings are shown with their evidence.
DETAILED = {"error": 8, "warning": 3}


def write_findings(page: Page, report: Report) -> None:
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in report.findings:
        groups.setdefault((finding.severity, finding.rule, finding.advice), []).append(finding)
    several = len({row["source"] for row in report.rows}) > 1

    def name(finding: Finding) -> str:
        return f"{finding.source}:{finding.title}" if several else finding.title

    for (severity, rule, advice), findings in groups.items():
        page.line()
        repeats = f" ({len(findings)})" if len(findings) > 1 else ""
        page.line((severity, STYLES[severity]), " ", (rule, "bold"), repeats)
        shown = len(findings) if len(findings) <= DETAILED[severity] + 1 else DETAILED[severity]
        for finding in findings[:shown]:
            page.paragraph(f"{name(finding)}: {finding.evidence}", indent="  ", hang="  ")
        if rest := findings[shown:]:
            page.paragraph(f"also {some(map(name, rest), shown * 2)}", indent="  ", hang="  ")
        page.paragraph(advice, "dim", indent="  ")
