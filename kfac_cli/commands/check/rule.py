"""A rule of `check`, which looks at one case at a time."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from types import UnionType
from typing import ClassVar, TypeVar

from kfac_cli.commands.check.subjects import Case
from kfac_cli.model.layer import Entry
from kfac_cli.rules.rule import Hit, Rule

Subject = TypeVar("Subject", bound=Case)


@dataclass(frozen=True, kw_only=True)
class SpectrumHit(Hit):
    """A hit with the numbers that its finding gives to scripts."""

    rank: int | None = None
    damping: float | None = None  # one that would work
    relative_damping: float | None = None


@dataclass(frozen=True, kw_only=True)
class ArrayHit(Hit):
    """A hit on a parameter, whose finding is about one of its arrays."""

    array: Entry


class CheckRule(Rule[Subject, Hit]):
    """A rule that fires at most once on each case of the kinds that `subject` names."""

    subject: ClassVar[type | UnionType]

    @abstractmethod
    def test(self, case: Subject) -> Hit | None:
        """Return the evidence and the likely cause, if the rule fires on `case`."""

    def hits(self, subject: Subject) -> Iterator[Hit]:
        if hit := self.test(subject):
            yield hit
