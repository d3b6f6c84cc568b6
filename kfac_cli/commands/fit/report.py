"""The row of `fit-update`, and the sentences around it."""

from kfac_cli.commands.fit import causes
from kfac_cli.commands.fit.options import FitOptions
from kfac_cli.commands.fit.values import Values, in_words, values_of
from kfac_cli.model.arrays import LazyArray
from kfac_cli.numerics.fitting.forms import Mode
from kfac_cli.numerics.fitting.identify import Identified
from kfac_cli.numerics.fitting.search import Doubt, Outcome
from kfac_cli.numerics.precision import HALF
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
# A pass is taken to be exact, so the verdict says if rounding may hide a fault above this share.
NOTABLE_TOLERANCE = 0.01


def result(
    identified: Identified | None,
    arrays: list[LazyArray],
    acts: Acts | None,
    options: FitOptions,
    remarks: list[Remark],
) -> Result:
    """Return the report on what was `identified`, which is None for an update that is zero.

    `arrays` are the inputs. `acts` is where a lone matrix acts, if one stood for the layer.
    """
    transpose = options.transpose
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
            verdict = _no_fit(identified, may_be_coarser=options.precision not in HALF)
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
        verdict += " The data do not tell the exponent from the damping."
    elif None in outcome.told.amounts:
        verdict += " A damping is too small or too large beside the eigenvalues to be told."
    if rivals := outcome.told.rival_modes:
        verdict += f" Within the rounding, mode {' or '.join(rivals)} fits too."
    if outcome.tolerance > NOTABLE_TOLERANCE:
        verdict += (
            f" Rounding may move this update by {outcome.tolerance:.2g} of its size, so a smaller "
            "fault may not show."
        )
    return verdict


def _no_fit(identified: Identified, may_be_coarser: bool) -> str:
    """Return the verdict on an update that no mode fits, with what to try if no slip is known.

    `may_be_coarser` says that the work may have had more rounding than was allowed for.
    """
    outcome = identified.outcome
    if outcome.told is not None or identified.slipped or identified.lines:
        return "Failed: no mode fits."
    sentences = [f"Failed: no mode fits. The nearest is off by {outcome.residual:.2g}."]
    if identified.hiding and outcome.doubt is not Doubt.ROUNDING:
        sentences.append(causes.of_rounding(identified))
    sentences.append(
        "Check that these are the factors that were applied, and that the update has no momentum "
        "or weight decay in it."
    )
    if may_be_coarser:
        sentences.append(
            f"If any step was in a coarser type than the files, give {option('precision')}."
        )
    return " ".join(sentences)
