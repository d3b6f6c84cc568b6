"""The recorded settings that changed during a run, other than by their schedules."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kfac_cli.commands.history.run import Run
from kfac_cli.model.records import Setting
from kfac_cli.report.content import Change

# A warm-up raises the rate no faster than the step, and a warm restart returns it to its peak. A
# rate that is this many times what those allow was set by hand.
RATE_JUMP = 1.5
# A schedule moves another setting a little in every interval, and never by this factor in one.
SETTING_JUMP = 3
# Schedulers keep these beside the rate. They change only when someone changes the rate itself.
BASE_RATES = "initial_lr", "max_lr"

# The settings at each checkpoint that has some, by step.
Series = dict[int, Mapping[str, Setting]]


def changes_in(run: Run) -> list[Change]:
    """Return each change once, in the order of the steps at which they first show."""
    groups: defaultdict[str, Series] = defaultdict(dict)
    for point in run.points:
        if point.layer.settings:
            groups[point.layer.group or point.layer.name][point.step] = point.layer.settings
    own = {x.step: x.records.settings for x in run.checkpoints if x.records.settings}
    changes: dict[tuple[int, str], Change] = {}
    for series in (*groups.values(), own):
        for change in _of_group(dict(sorted(series.items()))):
            changes.setdefault((change.step, change.setting), change)
    return sorted(changes.values(), key=lambda change: change.step)


def _of_group(series: Series) -> Iterator[Change]:
    names = dict.fromkeys(name for settings in series.values() for name in settings)
    for name in names:
        values = [(step, settings[name]) for step, settings in series.items() if name in settings]
        if name == "lr":
            yield from _of_rate(series)
        elif name not in BASE_RATES:
            yield from _of_setting(name, values)


def _of_rate(series: Series) -> Iterator[Change]:
    """Yield where the rate rose above all that its schedule can give, or its base was changed."""
    peak = 0.0
    earlier: tuple[int, Mapping[str, Setting]] | None = None
    for step, settings in series.items():
        if "lr" not in settings:
            continue
        rate = float(settings["lr"])
        if earlier:
            last_step, last = earlier
            before = float(last["lr"])
            bases = [float(last[name]) for name in BASE_RATES if name in last]
            # Only a rate that has not yet fallen can still be warming up.
            warm_up = step / max(last_step, 1e-9) if before >= peak else 1.0
            allowed = max([peak * warm_up, *bases])
            is_rebased = any(settings.get(name) != last.get(name) for name in BASE_RATES)
            if is_rebased or (allowed and rate > RATE_JUMP * allowed):
                yield Change(step, "lr", before, rate)
        peak = max(peak, rate)
        earlier = step, settings


def _of_setting(name: str, values: Sequence[tuple[int, Setting]]) -> Iterator[Change]:
    """Yield each change of one setting, unless it moves a little in neighbouring intervals too."""
    moved = [i for i in range(1, len(values)) if values[i][1] != values[i - 1][1]]
    places = set(moved)
    for i in moved:
        (_, before), (step, after) = values[i - 1], values[i]
        is_scheduled = i - 1 in places or i + 1 in places
        if not is_scheduled or _is_jump(before, after):
            yield Change(step, name, before, after)


def _is_jump(before: Setting, after: Setting) -> bool:
    if isinstance(before, str | bool) or isinstance(after, str | bool):
        return True
    if before <= 0 or after <= 0:
        return False  # a schedule may start or end at zero
    return abs(math.log(after / before)) > math.log(SETTING_JUMP)
