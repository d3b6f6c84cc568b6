"""`check` and `history` for CI systems: JUnit XML, and GitHub Actions annotations."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from kfac_cli.report.content import Finding, Report, Row, by_row
from kfac_cli.text import RUNNER_COMMAND, plain


def junit(report: Report) -> str:
    """Return XML with a test case for each row, and an `error` case for each thing not read."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=f"kfac {report.command or 'check'}")
    findings = by_row(report.findings)
    for row in report.rows:
        suite.append(_test_case(row, findings[row["source"], row.get("name", "")], report.strict))
    if report.gate_failed and suite.find("testcase/failure") is None:
        case = SubElement(suite, "testcase", classname="kfac", name="gate")
        SubElement(case, "failure", message=plain(report.summary[-1]))
    for number, error in enumerate(report.errors, 1):
        case = SubElement(suite, "testcase", classname="kfac", name=f"trouble {number}")
        SubElement(case, "error", message=plain(error))
    totals = {
        "tests": str(len(suite)),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": str(len(report.errors)),
    }
    root.attrib.update(totals)
    suite.attrib.update(totals)
    ElementTree.indent(root)
    # ASCII with character references is right whatever the encoding of standard output.
    body = ElementTree.tostring(root, encoding="us-ascii").decode()
    body = RUNNER_COMMAND.sub("&#35;", body)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _test_case(row: Row, findings: list[Finding], strict: bool) -> Element:
    """Return a row's case. Its errors fail it, and its warnings are output unless `strict`."""
    case = Element("testcase", classname=plain(row["source"]), name=plain(_case_name(row)))
    failing = [finding for finding in findings if strict or finding.severity == "error"]
    others = [finding for finding in findings if finding not in failing]
    if failing:
        failure = SubElement(case, "failure", type=failing[0].rule, message=_line(failing[0]))
        failure.text = "\n".join(map(_line, failing))
    if others:
        SubElement(case, "system-out").text = "\n".join(map(_line, others))
    return case


def _case_name(row: Row) -> str:
    """Return an array's name, or for a row of `history` its layer's, or else its step."""
    name = row.get("name")
    if "step" in row and row.get("layer"):
        name = row["layer"]
    return name or f"step {row.get('step')}"


def _line(finding: Finding) -> str:
    return plain(f"{finding.severity} {finding.rule}: {finding.title}: {finding.message}")


def github(report: Report) -> str:
    """Return a workflow command for each finding and each error, one on a line."""
    lines = []
    for finding in report.findings:
        level = "error" if report.strict else finding.severity
        title = _escape_property(f"kfac {finding.rule}: {finding.name}")
        message = _escape_message(f"{finding.title}: {finding.message}")
        file = _escape_property(report.files.get(finding.source, finding.source))
        lines.append(f"::{level} file={file},title={title}::{message}\n")
    errors = list(report.errors)
    if report.gate_failed and not report.findings:
        # Nothing else would say why the job failed.
        errors += report.summary[-1:]
    lines += [f"::error title=kfac::{_escape_message(error)}\n" for error in errors]
    return "".join(lines)


def _escape_message(text: str) -> str:
    return plain(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def _escape_property(text: str) -> str:
    return _escape_message(text).replace(":", "%3A").replace(",", "%2C")
