"""Applies the rules of `history` to a run."""

from collections.abc import Iterable
from dataclasses import replace

from kfac_cli.commands.history import rules
from kfac_cli.commands.history.losses import has_loss
from kfac_cli.commands.history.rule import HistoryRule, RunCase, Sign
from kfac_cli.commands.history.run import Run
from kfac_cli.rules.explained import defined_in
from kfac_cli.rules.rule import Need

RULES: list[HistoryRule] = defined_in(rules, HistoryRule)  # type: ignore[type-abstract]


def judge(run: Run) -> RunCase:
    """Return `run` with its signs: by checkpoint, and there the likeliest cause first.

    Each sign has its rule's name, a severity and an order, and its whole advice as its `cause`.
    """
    case = RunCase(run)
    lacking = unmet_needs(run)
    for rule in RULES:
        if not rule.needs.isdisjoint(lacking):
            continue
        case.signs += [
            replace(
                sign,
                rule=rule.name,
                severity=sign.severity or rule.severity,
                cause=rule.advice(sign),
                order=rule.order if sign.order is None else sign.order,
            )
            for sign in rule.hits(case)
        ]
    case.signs = in_order(case.signs)
    return case


def in_order(signs: Iterable[Sign]) -> list[Sign]:
    """Return `signs` by checkpoint, and there the errors and the likeliest cause first."""
    return sorted(signs, key=lambda x: (x.at, x.severity != "error", x.order, -x.gravity))


def unmet_needs(run: Run) -> list[Need]:
    """Return what some rule needs, and these checkpoints do not hold."""
    axes = [axis for point in run.points for axis in point.axes]
    has_bare = any(track.has_curvature and not track.points[-1].axes for track in run.tracks)
    held = {
        Need.COUNTERS: any(point.counter is not None for point in run.points),
        Need.LOSS: has_loss(run),
        Need.WEIGHTS: any(point.weight for point in run.points),
        Need.DERIVED: has_bare or any(axis.derived_same is not None for axis in axes),
    }
    return [need for need, is_held in held.items() if not is_held]
