"""The rule `indefinite`."""

from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    FactorCase,
)
from kfac_cli.commands.check.wording import (
    WIDENED,
    name_the_type,
)
from kfac_cli.measuring.outliers import outliers_of
from kfac_cli.numerics.precision import EPS, HALF
from kfac_cli.numerics.spectra.hidden import REACH
from kfac_cli.numerics.spectra.measurements import Measurements, Status
from kfac_cli.rules.rule import Hit, Need


class Indefinite(CheckRule[FactorCase]):
    """A factor has a negative eigenvalue.

    It fires when the least eigenvalue, with no damping, is below minus the noise floor: the most
    that rounding to the factor's type can move an eigenvalue. Large features raise that floor, so
    the factor is also judged with them scaled down.

    Why it matters: A sum of outer products has none. Along that direction the update climbs the
    loss, and Cholesky fails.

    Example: [[1, 2], [2, 1]] has the eigenvalues 3 and -1, where float32 explains about -4e-7.

    What to do: Check the sign, the decay and the type of the update. More damping only hides it.
    """

    name = "indefinite"
    order = 40
    severity = "error"
    subject = FactorCase
    needs = frozenset({Need.EIGENVALUES})
    remedy = "Check the sign, decay and type of the update. `kfac regularize` can clamp it."

    def test(self, case: FactorCase) -> Hit | None:
        undamped = case.measured.damped()
        if undamped.status is not Status.INDEFINITE or undamped.low is None:
            return None
        profile = case.profile
        evidence = (
            f"smallest eigenvalue {undamped.low:.3g} beside a largest of {undamped.high:.3g}, and "
            f"{_against_rounding(case.measured)}"
        )
        is_hidden = case.measured.hidden_floor is not None
        depth = -undamped.low / profile.frobenius
        # No type's rounding reaches a fair share of the features' own size.
        is_deep = is_hidden and 0 < profile.witness_level < REACH * -undamped.low
        if profile.precision not in HALF and depth < 2 * EPS["bfloat16"] and not is_deep:
            return Hit(evidence, WIDENED, name_the_type(self.remedy), gravity=depth)
        return Hit(evidence, "A sum of outer products has no negative eigenvalue.", gravity=depth)


def _against_rounding(measured: Measurements) -> str:
    """Say why the negative eigenvalue is no rounding."""
    profile = measured.profile
    if measured.hidden_floor is None:
        return f"{profile.precision} rounding explains {-profile.floor:.2g}"
    # That floor may be a test's cautious limit, far beyond real rounding, so it is not quoted.
    beyond = f"that is beyond {profile.precision} rounding"
    if profile.outliers:
        return f"{beyond} among its other features, as {outliers_of(profile)}"
    return f"{beyond} among its small features"
