"""Tells when the checkpoints of two runs have been taken for those of one."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median

from kfac_cli.commands.history.rule import RunCase
from kfac_cli.commands.history.run import Checkpoint, Run
from kfac_cli.errors import SourceError
from kfac_cli.model.records import Records

# Unit vectors that have nothing to do with each other lie sqrt(2) apart.
UNRELATED = 1.25
RELATED = 0.7
# Of the distance to the last checkpoint, the share under which the one before it is plainly nearer.
NEARER = 0.8


def two_runs(evidence: str) -> SourceError:
    """Return the error for checkpoints that `evidence` shows to be of two runs."""
    return SourceError(
        f"these checkpoints are of two runs: {evidence}. Give one run's checkpoints, by a glob or "
        "in a folder of their own."
    )


def require_one_run(case: RunCase) -> None:
    """Raise SourceError if the checkpoints cannot be those of one run."""
    rules = "blow-up", "collapse", "diverged", "non-finite"
    signs = [sign for sign in case.signs if sign.rule in rules]
    upheavals = {at for sign in signs for at in (sign.at, *(mark.at for mark in sign.marks))}
    # A rate that was raised, or weights that have blown up, go on making great changes.
    places = range(len(case.run.checkpoints))
    upheavals.update(at for at in places if case.raised("lr", at) or case.is_ruined(at))
    if evidence := _evidence(case.run, upheavals):
        raise two_runs(evidence)


def _evidence(run: Run, upheavals: Collection[int]) -> str | None:
    """Return why these checkpoints cannot be of one run, or None if they can.

    `upheavals` are the places of the checkpoints where a fault explains a great change.
    """
    for at, (old, new) in enumerate(pairwise(run.checkpoints), 1):
        both = f"{old.source} and {new.source}"
        # Without its model, a checkpoint's layers have no names to be told by.
        if not new.shares_layers and (old.lacks or new.lacks):
            continue
        # A checkpoint from before the first step, or of the model alone, has no optimiser's state.
        if old.libraries and new.libraries and old.libraries != new.libraries:
            return f"{both} were written by different optimisers"
        if not new.shares_layers:
            return f"{both} have no layer in common"
        if _are_of_two_plans(old.records, new.records):
            lengths = f"{old.records.max_steps} and {new.records.max_steps}"
            return f"{both} have a max_steps of {lengths}, and neither log continues the other"
        if at not in upheavals and _has_foreign_weights(run.checkpoints, at):
            return f"the weights of {both} are unrelated"
    if not upheavals and _alternate(run.checkpoints[2:]):
        return "each checkpoint is nearer to the one before the last than to the last"
    return None


def _are_of_two_plans(old: Records, new: Records) -> bool:
    """Return whether the Trainer planned two lengths, and not by a resume with more steps."""
    if old.max_steps is None or new.max_steps is None:
        return False
    return old.max_steps != new.max_steps and not new.continues


def _has_foreign_weights(checkpoints: Sequence[Checkpoint], at: int) -> bool:
    """Return whether its weights have nothing to do with the last ones, in a run that is steady."""
    new = checkpoints[at]
    if not new.by_weights or new.distance is None or new.distance < UNRELATED:
        return False
    if new.second_distance is not None and new.second_distance < RELATED:
        return True
    # Early training can remake the weights, so the rest of the run must have been steady.
    others = [x.distance for x in checkpoints if x is not new and x.distance]
    return at > 1 and bool(others) and median(others) < RELATED


def _alternate(checkpoints: Sequence[Checkpoint]) -> bool:
    """Return whether they come from two runs in turns."""
    return len(checkpoints) > 1 and all(
        x.distance and x.second_distance and x.second_distance < NEARER * x.distance
        for x in checkpoints
    )
