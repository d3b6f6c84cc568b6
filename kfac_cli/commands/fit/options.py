"""The options of `fit-update`."""

from dataclasses import dataclass

from kfac_cli.options.declare import declare
from kfac_cli.options.groups import Opening, Rounding


@dataclass(frozen=True, kw_only=True)
class FitOptions(Rounding, Opening):
    """The options of `fit-update`."""

    transpose: bool = declare(False, "The gradient and the update are stored [in, out].")
