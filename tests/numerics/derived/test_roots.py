import numpy as np
import pytest

from kfac_cli.model.arrays import InMemory
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.numerics.derived.examine import AxisArrays, Recipe, examine_axis
from kfac_cli.numerics.derived.probes import NARROW
from kfac_cli.numerics.derived.verdicts import Flaw


@pytest.mark.parametrize("width", [3, NARROW + 1])
def test_nothing_is_the_root_of_an_undamped_zero_factor(width):
    factor = InMemory(np.zeros((width, width)))
    root = InMemory(np.diag(np.linspace(1, 2, width)))
    arrays = AxisArrays(factor, None, None, root, None)
    verdicts = examine_axis(arrays, Recipe(RefreshSchedule(epsilon=0.0), exponent=-0.5))
    assert verdicts["inverse"].flaw is Flaw.UNFIT
