"""What a command returns, to the command line and to Python alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from kfac_cli.errors import InvalidParameterError, KfacError
from kfac_cli.model.arrays import Array
from kfac_cli.model.held import Held
from kfac_cli.report.content import Report, Row
from kfac_cli.report.data import document
from kfac_cli.spelling import as_flags, as_keywords


@dataclass(frozen=True, repr=False)
class Result(Report):
    """A report that can show itself.

    `passed`, `rows`, `findings`, `skipped`, `errors`, `arrays` and `to_dict()` are public. So are
    `first_bad`, `last_good`, `last_good_source` and `changes`, which only `history` sets.
    """

    # What `output` would save, by name. The command line streams these, and leaves both empty.
    arrays: Mapping[str, Array] = field(default_factory=dict, compare=False)
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, compare=False)

    def kfac_source(self) -> Held:
        """Return what another command reads when it is given this result as a source."""
        if not self.arrays:
            reasons = "".join(f" {error}" for error in self.errors[:1])
            raise InvalidParameterError(
                f"this result of {self.command} has no arrays, so it is no source.{reasons}"
            )
        return Held(self.command, self.arrays, self.attributes)

    def __bool__(self) -> bool:
        """Return `passed`, so that `assert result` fails when the command would."""
        return self.passed

    @property
    def first_bad(self) -> int | None:
        """The step of the first checkpoint with an error."""
        return self.run.first_bad if self.run else None

    @property
    def last_good(self) -> int | None:
        """The step of the last checkpoint from before the fault began."""
        return self.run.last_good if self.run else None

    @property
    def last_good_source(self) -> str | None:
        """The path of that checkpoint."""
        return self.run.last_good_source if self.run else None

    @property
    def changes(self) -> list[Row]:
        """`step`, `setting`, `before` and `after` of each setting that was changed in a run."""
        return [change._asdict() for change in self.run.changes] if self.run else []

    def delivered(self) -> Self:
        """Return this result. If a whole source failed, raise that, with this as its `partial`."""
        for remark in self.remarks:
            if isinstance(remark, KfacError):
                remark.partial = self
                raise remark
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return what the command prints as JSON."""
        return document(self.spelt(as_flags))

    def to_html(self) -> str:
        """Return the report as one HTML page, as `html` writes it.

        Unless `check` was given `html`, it may know only bounds of a wide factor's eigenvalues.
        The page then draws those, and says so.
        """
        from kfac_cli.report.html import page

        return page(self.spelt(as_flags))

    def __str__(self) -> str:
        from kfac_cli.report.table import as_text

        return as_text(self.spelt(as_keywords))

    def _repr_html_(self) -> str:
        """Return what a notebook shows."""
        from kfac_cli.report.notebook import as_html

        return as_html(self.spelt(as_keywords))

    def __repr__(self) -> str:
        tally = f"{len(self.rows)} rows, {len(self.findings)} findings"
        return f"<{self.command} result: passed={self.passed}, {tally}>"
