"""The sentence that says why no mode fits an update."""

from kfac_cli.commands.fit.values import in_words, values_of
from kfac_cli.numerics.fitting.forms import Mode
from kfac_cli.numerics.fitting.identify import Identified
from kfac_cli.numerics.fitting.lines import COLUMNS, Fault, Lines
from kfac_cli.numerics.fitting.search import Doubt
from kfac_cli.numerics.fitting.slips import Slip
from kfac_cli.text import some

SLIPS = {
    Slip.SWAPPED: "A and G are swapped, as they are for a weight that is stored transposed",
    Slip.UPDATE_TRANSPOSED: "The update's entries are in transposed order",
    Slip.GRADIENT_TRANSPOSED: "The gradient was transposed before the layer was applied",
    Slip.KRONECKER_ORDER: "A (x) G was applied in place of G (x) A, as for a transposed weight",
    Slip.BASIS_A_TRANSPOSED: "The eigenvectors of A were used transposed",
    Slip.BASIS_G_TRANSPOSED: "The eigenvectors of G were used transposed",
    Slip.BASES_TRANSPOSED: "The eigenvectors of A and of G were used transposed",
    Slip.LEFT_IN_EIGENBASIS: "The result was left in the eigenbasis, and not rotated back",
}
BY_CHANCE = "Too few entries stand above the rounding to tell a fit from chance."
BY_ROUNDING = "Rounding may hide the answer"
LEFT_OUT = {Mode.ONLY_A: "G", Mode.ONLY_G: "A"}


def cause(identified: Identified, is_flipped: bool) -> str | None:
    """Return what is wrong with an update, or None if it fits or nothing is known.

    With `is_flipped`, the rows of the user's array are the columns of the one that was fitted.
    """
    outcome = identified.outcome
    if outcome.told is not None:
        if side := LEFT_OUT.get(outcome.fit.form.mode):
            fitted = in_words(values_of(outcome, identified.curvature))
            return f"{side} was not applied, or its damping swamps it: the update is {fitted}."
        return None
    if slipped := identified.slipped:
        fitted = in_words(values_of(slipped.outcome, identified.curvature))
        return f"{SLIPS[slipped.slip]}; but for that, the update is {fitted}."
    if identified.lines:
        return _of_lines(identified.lines, is_flipped)
    if outcome.doubt is Doubt.CHANCE:
        return BY_CHANCE
    if outcome.doubt is Doubt.ROUNDING:
        return of_rounding(identified)
    return None


def of_rounding(identified: Identified) -> str:
    """Return a sentence on the dampings under which rounding keeps a right update from fitting."""
    if not identified.hiding:
        return f"{BY_ROUNDING}, since the layer amplifies it: use a wider type."
    limits = [f"{damping:.1g} in mode {mode}" for mode, damping in identified.hiding.items()]
    return (
        f"{BY_ROUNDING} if your damping is under about {', '.join(limits)}: then try a wider type, "
        "or more damping."
    )


def _of_lines(lines: Lines, is_flipped: bool) -> str:
    """Return a sentence such as "2 of 11 columns (0, 10) are zero, and the gradient's are not."."""
    is_column = lines.axis == COLUMNS
    noun = "columns" if is_column != is_flipped else "rows"
    verb = "is" if len(lines.indices) == 1 else "are"
    subject = f"{len(lines.indices)} of {lines.total} {noun} {verb}"
    places = some(_runs(lines.indices))
    if lines.fault is Fault.ZERO:
        return f"{subject} zero where the gradient is not ({places})."
    if lines.fault is Fault.OFF:
        return f"{subject} off ({places}), and the others fit."
    ratio = f"{lines.ratio:.4g}"
    times = "" if ratio == "1" else f" times {ratio}"
    return f"{subject} the gradient's own{times} ({places}), with no curvature applied."


def _runs(indices: list[int]) -> list[str]:
    """Return ascending `indices` with each run as its ends: 0, 1, 2, 5 are "0 to 2" and "5"."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][-1] == index - 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    return [str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
