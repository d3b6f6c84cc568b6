"""A rule of `history`, which looks at a whole run, and what such a rule finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from kfac_cli.commands.history.changes import changes_in
from kfac_cli.commands.history.growth import Growth
from kfac_cli.commands.history.movement import Movement, movements
from kfac_cli.commands.history.run import Run
from kfac_cli.commands.history.tracks import Interval, Track
from kfac_cli.report.content import Change
from kfac_cli.rules.rule import Hit, Rule


class Mark(NamedTuple):
    """A layer, or with None the run as a whole, at the checkpoint whose place is `at`."""

    track: Track | None
    at: int


@dataclass(frozen=True, kw_only=True)
class Sign(Hit):
    """A fault that shows at the checkpoint `at`, and began after the checkpoint `after`.

    Both are places in `Run.checkpoints`. An `after` of -1 says that it is older than them all.
    """

    at: int
    after: int
    track: Track | None = None  # None where the files point to no one layer
    marks: Sequence[Mark] = ()  # where else it shows
    # Of the signs at one checkpoint, the lowest is the likeliest cause. None is its rule's `order`.
    order: int | None = None
    only_logged: bool = False  # it came after the last checkpoint, which is not at fault
    rule: str = ""  # the judge fills it in


@dataclass
class RunCase:
    """A run, with the signs that the rules of a lower `order` have found in it."""

    run: Run
    signs: list[Sign] = field(default_factory=list)

    def found_by(self, rule: str) -> list[Sign]:
        """Return the signs of an earlier rule."""
        return [sign for sign in self.signs if sign.rule == rule]

    @property
    def restarts(self) -> set[int]:
        """The places where the optimiser lost its state. Nothing is compared across one."""
        return {sign.at for sign in self.found_by("restarted")}

    @cached_property
    def intervals(self) -> dict[Track, list[Interval]]:
        """Each layer's pairs of neighbouring points, but for those across a restart."""
        restarts = self.restarts
        return {track: list(track.intervals(restarts)) for track in self.run.tracks}

    @cached_property
    def movements(self) -> dict[int, Movement]:
        """How the weight matrices moved as a whole, by the place at which each interval ends."""
        return movements(self.run)

    @cached_property
    def highest_counters(self) -> list[int]:
        """The highest of the optimiser's counters at each checkpoint, or 0 where it has none."""
        highest = [0] * len(self.run.checkpoints)
        for point in self.run.points:
            highest[point.at] = max(highest[point.at], point.counter or 0)
        return highest

    @cached_property
    def changes(self) -> list[Change]:
        """The settings that changed other than by their schedules."""
        return changes_in(self.run)

    def raised(self, setting: str, at: int) -> bool:
        """Return whether `setting` was raised by hand just before the checkpoint `at`."""
        step = self.run.checkpoints[at].step
        changes = (x for x in self.changes if x.step == step and x.setting == setting)
        return any(float(change.after) > float(change.before) for change in changes)

    def is_ruined(self, at: int) -> bool:
        """Return whether an earlier rule has an error for the run's weights by the checkpoint `at`.

        What follows such a fault is no news, and would only bury its cause.
        """
        ruining = "diverged", "blow-up", "collapse", "non-finite"
        return any(x.severity == "error" and x.rule in ruining and x.at <= at for x in self.signs)

    @cached_property
    def growth(self) -> Growth:
        """How each weight and factor grew in each interval."""
        return Growth(self.run, self.restarts)


class HistoryRule(Rule[RunCase, Sign]):
    """A rule whose `hits` yields a Sign for each fault of its kind in a run."""
