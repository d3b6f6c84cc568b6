"""The row of `fit-update`, and the sentences around it."""

from kfac_cli.commands.fit import causes
from kfac_cli.commands.fit.values import Values, in_words, values_of
from kfac_cli.model.arrays import LazyArray
from kfac_cli.numerics.fitting.forms import Mode
from kfac_cli.numerics.fitting.identify import Identified
from kfac_cli.numerics.fitting.search import Outcome
from kfac_cli.numerics.precision import RTOL
from kfac_cli.numerics.spectra.preconditioning import Acts
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Remark
from kfac_cli.report.result import Result
from kfac_cli.spelling import option
from kfac_cli.text import dims

COLUMNS = (
    Column("mode", "mode"),
    Column("exponent", "exponent"),
    Column("scale", "scale"),
    Column("damping", "damping"),
    Column("damping_a", "on A"),
    Column("damping_g", "on G"),
    Column("relative_damping"),
    Column("residual", "residual"),
    Column("tolerance"),
    Column("cause"),
)
# If an update went through bfloat16 before it was saved, it is off by up to a few such steps.
HALF_PRECISION_RESIDUAL = RTOL["bfloat16"]


def result(
    identified: Identified | None,
    arrays: list[LazyArray],
    acts: Acts | None,
    transpose: bool,
    remarks: list[Remark],
) -> Result:
    """Return the report on what was `identified`, which is None for an update that is zero.

    `arrays` are the inputs. `acts` is where a lone matrix acts, if one stood for the layer.
    """
    row: Row = {column.key: None for column in COLUMNS}
    passed = False
    if identified is None:
        row |= {"mode": Mode.NONE, "scale": 0.0, "residual": 0.0, "cause": "The update is zero."}
        verdict = "Failed: no curvature was applied."
    else:
        outcome = identified.outcome
        row |= {"residual": outcome.residual, "tolerance": outcome.tolerance}
        is_flipped = acts is Acts.FIRST if acts else transpose
        row["cause"] = causes.cause(identified, is_flipped)
        if outcome.told is None or row["cause"]:
            verdict = _no_fit(identified, has_cause=bool(row["cause"]))
        else:
            values = values_of(outcome, identified.curvature)
            if acts and is_flipped != transpose:
                # The lone matrix acts on the weight's outputs, as G does.
                values = values._replace(damping_a=None, damping_g=values.damping_a)
            row |= values._asdict()
            passed = outcome.fit.exponent < 0
            verdict = _fitted(outcome, values)
    heading = ["update = scale * (damped layer)^exponent applied to grad"]
    heading += [f"{array.label}: {dims(array.shape)} {array.dtype}" for array in arrays]
    closing = [row["cause"], verdict] if row["cause"] else [verdict]
    parameters = {"transpose": True} if transpose else {}
    return Result(
        "fit-update", COLUMNS, parameters, [row], remarks, heading, closing, gate_failed=not passed
    )


def _fitted(outcome: Outcome, values: Values) -> str:
    """Return the verdict on an update that a mode fits."""
    if values.mode is Mode.NONE:
        return (
            "Failed: the update is a multiple of the gradient. The curvature was not applied, or "
            "the damping swamps it."
        )
    if outcome.fit.exponent >= 0:
        return f"Failed: the update is {in_words(values)}. That multiplies, and does not invert."
    verdict = f"Passed: the update is {in_words(values)}."
    assert outcome.told is not None
    if values.exponent is None:
        verdict += " The layer changes it too little to tell the exponent from the damping."
    elif None in outcome.told.amounts:
        verdict += " A damping is too small or too large beside the eigenvalues to be told."
    return verdict


def _no_fit(identified: Identified, has_cause: bool) -> str:
    """Return the verdict on an update that no mode fits, with what to try if nothing is known."""
    if has_cause:
        return "Failed: no mode fits."
    outcome = identified.outcome
    verdict = f"Failed: no mode fits. The nearest is off by {outcome.residual:.2g}."
    if outcome.residual < HALF_PRECISION_RESIDUAL:
        verdict += f" If the work was in a coarser type than the files, give {option('precision')}."
    return (
        f"{verdict} Check that these are the factors that were applied, and that the update has "
        "no momentum or weight decay in it."
    )
