"""Optimisers that are saved in a file for each rank, which holds a part of the state or all."""

from collections.abc import Sequence

from kfac_cli.sources.layouts.models import RANK
from kfac_cli.sources.layouts.optimisers.saved import SavedParameter


def without_other_ranks(parameters: Sequence[SavedParameter]) -> list[SavedParameter]:
    """Return `parameters` less those that have no state in one rank's file and some in another's.

    One that has state on no rank is kept once.
    """
    accounted_for = {_on_any_rank(parameter) for parameter in parameters if _has_state(parameter)}
    kept = []
    for parameter in parameters:
        if _has_state(parameter) or not RANK.search(parameter.owner):
            kept.append(parameter)
        elif _on_any_rank(parameter) not in accounted_for:
            accounted_for.add(_on_any_rank(parameter))
            kept.append(parameter)
    return kept


def _has_state(parameter: SavedParameter) -> bool:
    return any(node.arrays for node in parameter.state.values())


def _on_any_rank(parameter: SavedParameter) -> str:
    """Return the path of its state, with no rank's number in it."""
    return RANK.sub("rank", parameter.owner)
