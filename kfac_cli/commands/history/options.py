"""The options of `history`."""

from dataclasses import dataclass

from kfac_cli.options.declare import declare
from kfac_cli.options.groups import Cluster, Forcing, Gating, Naming, Opening, Rounding, Selecting


@dataclass(frozen=True, kw_only=True)
class HistoryOptions(Gating, Forcing, Naming, Selecting, Opening, Rounding, Cluster):
    """The options of `history`."""

    layers: bool = declare(False, "A row for each checkpoint and layer.")
