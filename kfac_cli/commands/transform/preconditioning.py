"""The K-FAC and EK-FAC updates, with their operands checked and their failures put in words."""

from kfac_cli.choices import DampingMode
from kfac_cli.commands.transform.operands import require_corrected_fit, require_gradient_fit
from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.spectra import preconditioning
from kfac_cli.numerics.spectra.preconditioning import Acts, NotInvertibleError, Update
from kfac_cli.options.damping import as_option
from kfac_cli.spelling import option


def precondition(
    gradient: LazyArray,
    a: LazyArray,
    g: LazyArray,
    damping: Damping,
    mode: DampingMode,
    precision: str | None = None,
    transpose: bool = False,
) -> Update:
    """Return G^-1 @ gradient @ A^-1, damped in `mode`. `require_gradient_fit` gives the shapes."""
    require_gradient_fit(gradient, a, g, transpose)
    try:
        return preconditioning.precondition(gradient, a, g, damping, mode, precision, transpose)
    except NotInvertibleError as failure:
        raise _not_invertible(_statuses(failure), damping, failure.works, mode) from None


def require_factor_mode(matrix: LazyArray, mode: DampingMode | None) -> None:
    """Refuse a mode that needs two factors, for one `matrix` that stands for the layer."""
    if mode not in (None, DampingMode.FACTOR):
        raise InvalidParameterError(
            f"{matrix.label} is one matrix, and {option('damping_mode', str(mode))} needs a layer "
            "with A and G."
        )


def precondition_single(
    gradient: LazyArray, matrix: LazyArray, acts: Acts, damping: Damping, precision: str | None
) -> Update:
    """Return `gradient` with (H + L I)^-1 applied where it `acts`, with H `matrix` [n, n]."""
    try:
        return preconditioning.precondition_single(gradient, matrix, acts, damping, precision)
    except NotInvertibleError as failure:
        raise _not_invertible(_statuses(failure), damping, failure.works) from None


def precondition_corrected(
    gradient: LazyArray,
    qa: LazyArray,
    qg: LazyArray,
    corrected: LazyArray,
    damping: Damping,
    transpose: bool = False,
) -> Update:
    """Return QG ((QG^T gradient QA) / (lam + L)) QA^T, with lam `corrected` [out, in]."""
    require_gradient_fit(gradient, qa, qg, transpose)
    require_corrected_fit(corrected, gradient, qa, qg)
    try:
        return preconditioning.precondition_corrected(
            gradient, qa, qg, corrected, damping, transpose
        )
    except NotInvertibleError as failure:
        (culprit,) = failure.culprits
        cause = f"the smallest of {culprit.label} is {culprit.smallest:.3g}"
        raise _not_invertible(cause, damping, failure.works) from None


def _statuses(failure: NotInvertibleError) -> str:
    """Return what is wrong with each factor that keeps a layer from being inverted."""
    return " and ".join(
        f"{culprit.label} is {culprit.status} (smallest eigenvalue {culprit.smallest:.3g})"
        for culprit in failure.culprits
    )


def _not_invertible(
    cause: str, damping: Damping, works: Damping | None, mode: DampingMode | None = None
) -> InvalidParameterError:
    """Return the error for a layer that `damping` leaves singular, and that `works` would mend."""
    state = f"at {as_option(damping)}" if damping else "with no damping"
    if works is None:
        advice = f"Its mean eigenvalue is not positive, so give {option('damping')}."
    elif mode is None:
        advice = f"{as_option(works)} works."
    else:
        advice = f"{as_option(works)} works in {mode} mode."
    return InvalidParameterError(f"{cause}, so the layer cannot be inverted {state}. {advice}")
