"""The options of `inspect`, `condition`, `spectrum` and `load`."""

from dataclasses import dataclass

from kfac_cli.options.groups import Opening, Rounding, Selecting


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Selecting, Opening, Rounding):
    """The options of `inspect`."""
