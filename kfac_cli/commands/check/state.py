"""Measures what an optimiser keeps for one parameter, reading each array once."""

from dataclasses import dataclass, field

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Bound, Entry, Moments
from kfac_cli.numerics import moments as numerics
from kfac_cli.numerics.moments import Excess, MomentStats
from kfac_cli.numerics.precision import HALF, SMALLEST_NORMAL, float_type

# A change of the betas, as under OneCycleLR or in a resume, moves the bound by less than this.
MARGIN = 10
# In 16 bits a small increment is rounded away, so an average can lag this much behind.
HALF_MARGIN = 16
# Where the betas are not saved, these give the loosest bound in common use.
LOOSE_BETAS = 0.9, 0.9999
# A gradient of this size ends any run, so an entry of a moment beyond it is looked at again.
HUGE = 1e8


@dataclass
class MeasuredState:
    """The stats of a parameter's arrays by their names, and how they stand to one another."""

    stats: dict[str, MomentStats] = field(default_factory=dict)
    excess: Excess = field(default_factory=Excess)
    share_under_epsilon: float = 0.0  # of the second moment's roots
    master_distance: float | None = None  # ||master - weight||
    # For an array whose peak stands alone far above the rest, the size of that rest.
    runners_up: dict[str, float] = field(default_factory=dict)

    def finite(self, entry: Entry | None) -> MomentStats | None:
        """Return the stats of `entry`, or None if it has none, or holds NaN or Inf."""
        stats = self.stats.get(entry.name) if entry else None
        return stats if stats and not stats.bad.total else None


def allowed_ratio(moments: Moments, steps: int | None, decay: float | None = None) -> float:
    """Return the most that m^2 / v may be, with a margin. `decay` replaces the second beta."""
    beta1, beta2 = moments.betas or LOOSE_BETAS
    limit = MARGIN * numerics.moment_bound(beta1, decay or beta2, steps if moments.betas else None)
    if any(entry.array.dtype in HALF for entry in moments.judged):
        limit *= HALF_MARGIN
    return limit


def underflow(moments: Moments, array: LazyArray) -> float:
    """Return how much of each entry of a mean of squares may have been lost to underflow."""
    _, beta2 = moments.betas or LOOSE_BETAS
    return SMALLEST_NORMAL[float_type(array.dtype)] / max(1 - beta2, 1e-6)


def measure_state(moments: Moments, weight: Entry | None, steps: int | None) -> MeasuredState:
    """Return the measurements of the arrays of `moments`, after `steps` steps.

    `weight` is read only if there is a master copy to hold against it.
    """
    state = MeasuredState()
    first, second, master = moments.first, moments.second, moments.master
    if first and second and first.array.shape == second.array.shape:
        pair = numerics.moment_pair(
            first.array,
            second.array,
            limit=allowed_ratio(moments, steps) if moments.bound is Bound.BY_ENTRY else None,
            floor=underflow(moments, second.array),
            level=moments.epsilon_level(steps),
        )
        state.stats = {first.name: pair.first, second.name: pair.second}
        state.excess = pair.excess
        state.share_under_epsilon = pair.share_under
    if first and moments.peak and first.array.shape == moments.peak.array.shape:
        pair = numerics.moment_pair(
            first.array,
            moments.peak.array,
            limit=(MARGIN * numerics.peak_bound(*(moments.betas or LOOSE_BETAS))) ** 2,
            floor=SMALLEST_NORMAL[float_type(moments.peak.array.dtype)] ** 2,
            is_root=True,
        )
        state.stats |= {first.name: pair.first, moments.peak.name: pair.second}
        state.excess = pair.excess
    if master and weight and master.array.shape == weight.array.shape:
        of_master, of_weight, distance = numerics.master_error(master.array, weight.array)
        state.stats |= {master.name: of_master, weight.name: of_weight}
        state.master_distance = distance
    for entry in moments.judged:
        if entry.name not in state.stats:
            state.stats[entry.name] = numerics.moment_stats(entry.array)
        gap = HUGE if entry in (first, master) else HUGE**2
        stats = state.finite(entry)
        if stats and stats.peak > gap:
            rest = numerics.runner_up(entry.array, stats.peak, gap)
            if rest is not None:
                state.runners_up[entry.name] = rest
    return state
