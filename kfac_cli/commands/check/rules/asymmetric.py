"""The rule `asymmetric`."""

from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    FactorCase,
    WeightCase,
)
from kfac_cli.commands.check.wording import (
    WIDENED,
    name_the_type,
)
from kfac_cli.numerics.precision import EPS, symmetry_tolerance
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY
from kfac_cli.rules.rule import Hit
from kfac_cli.spelling import option
from kfac_cli.text import dims


class Asymmetric(CheckRule[FactorCase | WeightCase]):
    """A factor is not symmetric.

    It fires when ||M - M^T|| / ||M|| is more than the rounding of the factor's type explains. A
    matrix that only its shape made a factor, and that is as far from symmetric as a random one, is
    taken for a weight and gets a warning, unless it lies in a model with no factors.

    Why it matters: A sum of outer products is symmetric. Solvers such as `eigh` read one triangle
    only, so they give a wrong answer in silence.

    Example: [[2, 1], [0, 2]] has an asymmetry of 0.47, where float32 explains about 1e-6. Only its
    upper triangle was filled in.

    What to do: Check the code that builds it. If it was summed in a narrower type and widened,
    name that type with --precision.
    """

    name = "asymmetric"
    order = 30
    severity = "error"
    subject = FactorCase | WeightCase
    remedy = "Check the code that builds it. `kfac matrix symmetrize` gives (M + M^T) / 2."

    def test(self, case: FactorCase | WeightCase) -> Hit | None:
        profile = case.profile
        if profile.bad.total or profile.symmetric:
            return None
        evidence = f"||M - M^T|| / ||M|| is {profile.asymmetry:.3g}"
        if profile.shape[0] != profile.shape[1]:
            evidence = f"it is {dims(profile.shape)}, not square"
        if isinstance(case, WeightCase):
            cause = "Such an array is probably a weight and not a factor, so it gets no other rule."
            remedy = f"{option('select')} or {option('exclude')} leaves it out."
            return Hit(evidence, cause, remedy, "warning")
        tolerance = symmetry_tolerance(profile.size, profile.precision)
        evidence += f", and {profile.precision} rounding explains {tolerance:.2g}"
        if profile.asymmetry <= 2 * EPS["bfloat16"]:
            return Hit(evidence, WIDENED, name_the_type(self.remedy))
        if profile.asymmetry > WEIGHT_ASYMMETRY:
            cause = "It may be one triangle, eigenvectors, a weight or a gradient."
        else:
            cause = "Its two sides may come from different samples or steps."
        return Hit(evidence, cause, gravity=profile.asymmetry)
