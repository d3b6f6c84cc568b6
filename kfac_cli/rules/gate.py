"""How findings become a verdict, for `check` and `history` alike."""

from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.report.content import Finding
from kfac_cli.spelling import option
from kfac_cli.text import count


class Gate(NamedTuple):
    """The findings of one command, the likeliest cause first."""

    findings: Sequence[Finding]
    strict: bool  # warnings fail too
    incomplete: bool  # something could not be read or worked out

    @property
    def errors(self) -> list[Finding]:
        """The findings that are errors."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def failed(self) -> bool:
        """Whether there is an error or, under `strict`, any finding. The command then exits 1."""
        return bool(self.findings if self.strict else self.errors)

    @property
    def verdict(self) -> str:
        """A sentence such as `Failed: 1 error, 2 warnings.`"""
        warnings = len(self.findings) - len(self.errors)
        word = "Failed" if self.failed else "Passed"
        if self.incomplete:
            word = "Incomplete"
        if self.strict and warnings:
            word += f" ({option('strict', True)})"
        return f"{word}: {count(len(self.errors), 'error')}, {count(warnings, 'warning')}."

    @property
    def pointer(self) -> list[str]:
        """If it failed, a line that says where the first failing rule is explained."""
        if not self.failed:
            return []
        first = (self.errors or self.findings)[0]
        return [f"`kfac explain {first.rule}` says what that rule tests, and what to do."]
