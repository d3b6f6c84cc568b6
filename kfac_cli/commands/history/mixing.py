"""Tells when the checkpoints of two runs have been taken for those of one."""

from itertools import pairwise
from statistics import median

from kfac_cli.commands.history.run import Checkpoint, Run

# Unit vectors that have nothing to do with each other lie sqrt(2) apart.
UNRELATED, RELATED = 1.25, 0.7


def mixed(run: Run, explained: set[int]) -> str | None:
    """The evidence, if there is some. A fault at the `explained` checkpoints changes much, too."""
    checkpoints = run.checkpoints
    for at, (old, new) in enumerate(pairwise(checkpoints), 1):
        both = f"{old.source} and {new.source}"
        if old.libraries != new.libraries:
            return f"{both} were written by different optimisers"
        if not new.shared:
            return f"{both} have no layer in common"
        near, far = new.distances
        if not new.by_weights or near is None or near < UNRELATED or at in explained:
            continue
        # Early training can remake the weights, so the rest of the run must have been steady.
        others = [x.distances[0] for x in checkpoints[1:] if x is not new and x.distances[0]]
        if (far is not None and far < RELATED) or (at > 1 and others and median(others) < RELATED):
            return f"the weights of {both} are unrelated"
    if _alternate(checkpoints[2:]) and not explained:
        return "each checkpoint is nearer to the one before the last than to the last"
    return None


def _alternate(checkpoints: list[Checkpoint]) -> bool:
    pairs = (checkpoint.distances for checkpoint in checkpoints)
    return len(checkpoints) > 1 and all(near and far and far < 0.8 * near for near, far in pairs)
