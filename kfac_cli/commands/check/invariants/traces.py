"""The factors of Shampoo and SOAP, and SOAP's second moment, sum the same squared gradients."""

from kfac_cli.commands.check.rule import ArrayHit
from kfac_cli.commands.check.state import underflow
from kfac_cli.commands.check.subjects import ParameterCase
from kfac_cli.numerics.precision import HALF

# The most that one of two equal traces may be of the other. Products in 16 bits account for a few
# percent. A running average that is stored in 16 bits drops small terms, and drifts further.
TRACE_RATIO = 1.25
HALF_TRACE_RATIO = 3.0


def unequal_traces(case: ParameterCase) -> ArrayHit | None:
    """Each of Shampoo's and SOAP's factors has the trace that the squared gradients sum to."""
    if not case.layer.laws.equal_traces or len(case.traces) < 2:
        return None
    small, *_, large = sorted(case.traces, key=case.traces.__getitem__)
    # What is left of the large one's start, and what the small one's terms lost to underflow.
    width = large.array.shape[-1]
    lost = width * small.array.shape[-1] * underflow(case.moments, small.array)
    slack = case.layer.laws.start * width + lost
    if case.traces[large] <= _trace_ratio(case) * (abs(case.traces[small]) + slack):
        return None
    return ArrayHit(
        f"its trace is {case.traces[large]:.4g}, and that of {small.name} {case.traces[small]:.4g}",
        "Both sum the same squared gradients, so one was rescaled, reset or taken from another "
        "layer or step.",
        array=large,
    )


def moment_unlike_trace(case: ParameterCase) -> ArrayHit | None:
    """SOAP's second moment sums to the trace of its factors."""
    sums = _moment_and_trace(case)
    if not (sums and case.moments.second):
        return None
    total, trace, lost = sums
    # A counter that others share says nothing of how many gradients this parameter has had.
    is_too_small = case.layer.schedule.shared_by == 1 and is_trace_too_large(case)
    if not (is_too_small or total > _trace_ratio(case) * (trace + lost)):
        return None
    return ArrayHit(
        f"it sums to {total:.4g}, and the trace of its factors is {trace:.4g}",
        "Both average the same squared gradients, so one was rescaled, reset or taken from "
        "another layer or step.",
        array=case.moments.second,
    )


def is_trace_too_large(case: ParameterCase) -> bool:
    """Return whether the trace is beyond the second moment's sum, if each step gave a gradient."""
    sums = _moment_and_trace(case)
    if not sums:
        return False
    total, trace, lost = sums
    schedule = case.layer.schedule
    # The first gradient enters the factors alone, and may be a thousand times the later ones.
    decay = schedule.decay or (case.moments.betas or (0, 1))[1]
    is_settled = decay ** (schedule.step or 0) < 1e-6
    return is_settled and trace > 2 * _trace_ratio(case) * (total + lost)


def _moment_and_trace(case: ParameterCase) -> tuple[float, float, float] | None:
    """Return the second moment's sum, the trace that must equal it, and what underflow may take."""
    second = case.moments.second
    stats = case.measured.finite(second)
    if not (case.layer.laws.moment_sums_to_trace and second and stats and case.traces):
        return None
    lost = second.array.size * underflow(case.moments, second.array)
    return stats.total, max(case.traces.values()), lost


def _trace_ratio(case: ParameterCase) -> float:
    dtypes = [entry.array.dtype for entry in (*case.traces, *case.moments.judged)]
    if case.settings.precision in HALF or any(dtype in HALF for dtype in dtypes):
        return HALF_TRACE_RATIO
    return TRACE_RATIO
