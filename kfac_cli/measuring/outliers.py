"""Words for the few large features that hold most of a factor's trace."""

import math

from kfac_cli.numerics.spectra.profile import Profile
from kfac_cli.text import some


def outliers_of(profile: Profile) -> str:
    """Name the few features that hold most of a factor's trace, or return "" if none do."""
    if not profile.outliers:
        return ""
    indices = profile.outliers.indices
    # Rounded down, since 100% would say that the others hold nothing.
    share = f"{min(math.floor(profile.outliers.share * 1e4), 9999) / 100:g}%"
    if len(indices) == 1:
        return f"feature {indices[0]} holds {share} of the trace"
    return f"features {some(indices)} hold {share} of the trace"
