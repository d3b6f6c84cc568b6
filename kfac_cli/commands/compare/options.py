"""The options of `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kfac_cli.options.declare import declare
from kfac_cli.options.groups import Cores, Opening, Rounding, Selecting


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Selecting, Opening, Rounding, Cores):
    """The options of `compare`."""

    atol: float | None = declare(
        None, "Absolute tolerance.", metavar="A", flags=("--atol", "--tolerance"), least=0
    )
    rtol: float | None = declare(
        None, "Relative tolerance. [default: by the coarser float type]", metavar="R", least=0
    )
    equal_nan: bool = declare(False, "Accept the same NaN or Inf in the same place.")
    up_to_scale: bool = declare(False, "Divide out a positive fitted scale first.")
    reshape: bool = declare(False, "Read ACTUAL in EXPECTED's shape, if it has as many entries.")
    only_differences: bool = declare(False, "Leave out the rows that pass.")
    rename: Sequence[str] | Mapping[str, str] = declare(
        (), "Replace a prefix of ACTUAL's names. Repeatable.", metavar="OLD=NEW"
    )
