"""The one shape of a rule, for `check` and `history` alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, Generic, TypeVar

from kfac_cli.report.content import Severity
from kfac_cli.rules.explained import Explained


class Need(Enum):
    """What must have been saved or measured for a rule to judge."""

    VALUES = auto()  # what one pass over an array gives
    # A factor's least and greatest eigenvalue. A rule that needs them must come only nearer to
    # firing as they move apart, or else only as they move together. Then it fires nowhere between
    # two bounds at which it is silent, and `check` need not compute them.
    EIGENVALUES = auto()
    WEIGHTS = auto()
    DERIVED = auto()  # bases, eigenvalues or roots
    COUNTERS = auto()  # the optimiser's count of steps
    LOSS = auto()  # the run's own, in its checkpoints or in its log


@dataclass(frozen=True)
class Hit:
    """A rule firing: what was seen, the likely cause, and what to do."""

    evidence: str  # particular to its subject, with no full stop
    cause: str
    remedy: str | None = None  # in place of the rule's own
    severity: Severity | None = None  # likewise
    gravity: float = 0.0  # of one rule's hits, the gravest comes first


Subject = TypeVar("Subject")
Found = TypeVar("Found", bound=Hit)


class Rule(Explained, ABC, Generic[Subject, Found]):
    """A test of one kind of subject. Its docstring is its explanation, as `Explained` lays out.

    A subclass with a `name`, in a module of a command's `rules` package, is one of its rules.
    """

    severity: ClassVar[Severity]
    needs: ClassVar[frozenset[Need]] = frozenset({Need.VALUES})
    remedy: ClassVar[str] = ""

    @abstractmethod
    def hits(self, subject: Subject) -> Iterable[Found]:
        """Return each place where the rule fires on `subject`."""

    def advice(self, hit: Hit) -> str:
        """Return the likely cause of `hit`, and then the remedy."""
        return f"{hit.cause} {hit.remedy or self.remedy}".strip()
