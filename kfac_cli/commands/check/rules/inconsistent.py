"""The rule `inconsistent`."""

from collections.abc import Callable

from kfac_cli.commands.check.invariants import moments, structure, traces
from kfac_cli.commands.check.rule import ArrayHit, CheckRule
from kfac_cli.commands.check.subjects import ParameterCase
from kfac_cli.rules.rule import Hit

# The plainest evidence comes first, since only one is reported for a parameter.
LAWS: tuple[Callable[[ParameterCase], ArrayHit | None], ...] = (
    structure.lacks_an_array,
    moments.all_wiped,
    structure.wrong_shape,
    structure.master_unlike_weight,
    moments.negative_square,
    moments.lone_peak,
    traces.unequal_traces,
    moments.first_beyond_second,
    moments.first_beyond_peak,
    moments.lost_first,
    traces.moment_unlike_trace,
)


class Inconsistent(CheckRule[ParameterCase]):
    """The arrays that an optimiser keeps for a parameter cannot all be right.

    It tests laws that hold at every step, so it needs one file and no tuning. A state has every
    array that its optimiser always keeps, and its moments have the weight's shape. A second moment
    is not negative, and no entry of a moment stands alone 1e8 times above the rest. A master copy
    rounds to its weight. In Adam, the first moment squared is at most a known multiple of the
    second, and is not zero unless it had time to decay. Adamax's is held by its maximum. In Shampoo
    and SOAP, the factors have equal traces. Each law has a margin for rounding, and those of one
    optimiser are tested only where its keys and settings identify it.

    Why it matters: The file loads and holds no NaN, and the run that resumes from it takes a wild
    step, or quietly trains worse.

    Example: With betas of 0.9 and 0.999, a second moment of 1e-6 allows a first of 0.0073 at most.
    One of 5 was not made by Adam.

    What to do: Resume from another checkpoint, or reset this parameter's state. If every save has
    it, look at how the ranks' state is gathered.
    """

    name = "inconsistent"
    order = 95
    severity = "error"
    subject = ParameterCase
    remedy = "Resume from another checkpoint, or reset this parameter's state."

    def test(self, case: ParameterCase) -> Hit | None:
        for law in LAWS:
            if hit := law(case):
                return hit
        return None
