"""Looks at what a candidate lists, where names cannot tell. Only single numbers are read."""

import re
from typing import NamedTuple

from kfac_cli.commands.history.checkpoints import Candidate
from kfac_cli.errors import KfacError
from kfac_cli.model.layer import Entry, Role
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.options.config import Config
from kfac_cli.sources.opening import Sources

IN_OPTIMISER = re.compile(r"(^|[/.])(optim\w*|opt_state)[/.]")
# DeepSpeed's and Megatron's keys for state that is cut across ranks, with no regard to parameters.
FLAT_BUCKET = re.compile(
    r"single_partition_of_fp32_groups|fp32_flat_groups|fp32_groups_flat"
    r"|optimizer[./]distributed[./]dp_group_idx|(^|/)distrib_optim/"
)


class Contents(NamedTuple):
    """What a candidate holds."""

    has_weights: bool
    has_state: bool  # of an optimiser, or curvature
    has_flat_buckets: bool
    outline: int  # a hash of its weights' names and shapes, or else of all its arrays'
    recorded_step: int | None  # the run's own
    counter: int | None  # the optimiser's

    @property
    def is_checkpoint(self) -> bool:
        """Whether it has weights or state, as logs and samples have not."""
        return self.has_weights or self.has_state


class Inspector:
    """Lists candidates, each only once."""

    def __init__(self, raw: bool, config: Config) -> None:
        self.raw = raw
        self.config = config
        self._known: dict[tuple[str, tuple[str, ...]], Contents | KfacError] = {}

    def contents(self, candidate: Candidate) -> Contents | KfacError:
        """Return what `candidate` holds, or why it cannot be opened."""
        key = candidate.text, candidate.files
        if key not in self._known:
            try:
                with Sources(self.raw, self.config) as opened:
                    self._known[key] = _contents_of(candidate.open(opened))
            except KfacError as error:
                self._known[key] = error
        return self._known[key]

    def readable(self, candidate: Candidate) -> Contents | None:
        """Return what `candidate` holds, or None if it cannot be opened."""
        contents = self.contents(candidate)
        return contents if isinstance(contents, Contents) else None


def _contents_of(snapshot: Snapshot) -> Contents:
    entries = [*snapshot.arrays, *snapshot.auxiliary]
    has_curvature = any(layer.entries and not layer.is_weight for layer in snapshot.layers)
    outlined = snapshot.weights or {entry.name: entry for entry in entries}
    schedules = [layer.schedule for layer in (*snapshot.layers, *snapshot.parameters)]
    counters = [schedule.step for schedule in schedules if schedule.step is not None]
    return Contents(
        has_weights=bool(snapshot.weights),
        has_state=has_curvature or any(map(_is_state, entries)),
        has_flat_buckets=any(FLAT_BUCKET.search(entry.name) for entry in entries),
        outline=hash(frozenset((name, entry.array.shape) for name, entry in outlined.items())),
        recorded_step=_recorded_step(snapshot),
        counter=max(counters, default=None),
    )


def _is_state(entry: Entry) -> bool:
    if entry.array.size <= 1 or "float" not in entry.array.dtype:
        return False
    return entry.role is Role.STATE or bool(IN_OPTIMISER.search(entry.name))


def _recorded_step(snapshot: Snapshot) -> int | None:
    """Return the step among its objects, or else the one among its file's attributes."""
    if snapshot.step is not None:
        return snapshot.step
    try:
        return int(snapshot.attributes[""]()["step"])
    except (KeyError, ValueError, TypeError):
        return None
