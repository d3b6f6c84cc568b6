"""`check` and `history` for CI systems: JUnit XML, and GitHub Actions annotations."""

from collections import defaultdict
from xml.etree import ElementTree

from kfac_cli.report.content import Finding, Report
from kfac_cli.text import RUNNER_COMMAND, plain


def junit(report: Report) -> str:
    """A test case for each array, and an `error` case for each thing that could not be read."""
    against = defaultdict[tuple[str, str], list[Finding]](list)
    for finding in report.findings:
        for key in finding.arrays:
            against[key].append(finding)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=f"kfac {report.command or 'check'}")
    failures = 0
    for row in report.rows:
        name = row.get("layer") or row.get("name") if "step" in row else row["name"]
        names = {
            "classname": plain(row["source"]),
            "name": plain(name or f"step {row.get('step')}"),
        }
        case = ElementTree.SubElement(suite, "testcase", names)
        findings = against[row["source"], row.get("name", "")]
        failing = [f for f in findings if f.severity == "error" or report.strict]
        if failing:
            failures += 1
            headline = {"type": failing[0].rule, "message": _line(failing[0])}
            ElementTree.SubElement(case, "failure", headline).text = "\n".join(map(_line, failing))
        if remarks := [_line(finding) for finding in findings if finding not in failing]:
            ElementTree.SubElement(case, "system-out").text = "\n".join(remarks)
    if report.gate_failed and not failures:
        failures, case = 1, ElementTree.SubElement(suite, "testcase", classname="kfac", name="gate")
        ElementTree.SubElement(case, "failure", message=plain(report.summary[-1]))
    for number, error in enumerate(report.errors, 1):
        case = ElementTree.SubElement(suite, "testcase", classname="kfac", name=f"trouble {number}")
        ElementTree.SubElement(case, "error", message=plain(error))
    totals = {"tests": len(suite), "failures": failures, "errors": len(report.errors)}
    for element in (root, suite):
        element.attrib.update({key: str(value) for key, value in totals.items()})
    ElementTree.indent(root)
    # ASCII with character references is right whatever the encoding of standard output.
    body = ElementTree.tostring(root, encoding="us-ascii").decode()
    body = RUNNER_COMMAND.sub("&#35;", body)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _line(finding: Finding) -> str:
    return plain(f"{finding.severity} {finding.rule}: {finding.title}: {finding.message}")


def github(report: Report) -> str:
    lines = []
    for finding in report.findings:
        level = "error" if report.strict else finding.severity
        title = _property(f"kfac {finding.rule}: {finding.name}")
        message = _message(f"{finding.title}: {finding.message}")
        file = _property(report.files.get(finding.source, finding.source))
        lines.append(f"::{level} file={file},title={title}::{message}\n")
    unexplained = report.summary[-1:] if report.gate_failed and not report.findings else []
    lines += [f"::error title=kfac::{_message(x)}\n" for x in [*report.errors, *unexplained]]
    return "".join(lines)


def _message(text: str) -> str:
    return plain(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def _property(text: str) -> str:
    return _message(text).replace(":", "%3A").replace(",", "%2C")
