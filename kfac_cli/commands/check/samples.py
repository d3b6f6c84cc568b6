"""Looks up the saved counts of samples that may account for a fault of a plain factor."""

from collections.abc import Mapping, Sequence

from kfac_cli.model.experts import expert_family
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.spectra.measurements import Measurements, Status
from kfac_cli.options.settings import Settings
from kfac_cli.sources.factors import Factor
from kfac_cli.sources.sample_counts import SampleCounts


def telling_counts(
    snapshots: Sequence[Snapshot],
    measured: Mapping[Factor, Measurements],
    settings: Mapping[Factor, Settings],
) -> dict[Factor, int]:
    """Return the saved count of each plain factor on which a finding may quote one."""
    by_source = {snapshot.source: SampleCounts(snapshot) for snapshot in snapshots}
    counts = {}
    for factor, measurements in measured.items():
        if factor.layer.library or not _may_lack_samples(factor, measurements, settings[factor]):
            continue
        count = by_source[factor.entry.source].of(factor.entry)
        if count is not None:
            counts[factor] = count
    return counts


def needs_rank(measured: Measurements, samples: int) -> bool:
    """Return whether only the rank, which is not yet known, can confirm so few `samples`.

    Quantisers often count sequences, each of many tokens. The rank is at least trace^2 / ||M||_F^2,
    which may show that with no eigenvalue.
    """
    profile = measured.profile
    if measured.rank is not None or not measured.extremes or not profile.frobenius:
        return False
    least_rank = (profile.trace / profile.frobenius) ** 2
    return least_rank - 1 < samples < profile.size


def _may_lack_samples(factor: Factor, measured: Measurements, settings: Settings) -> bool:
    """Return whether `factor` is zero or NaN, or is singular where a damping is no answer."""
    profile = measured.profile
    if profile.bad.total or not profile.frobenius:
        return True
    # K-FAC's batches are often narrower than its layers, and its damping is there for that.
    is_ordinary = len(factor.layer.sides) == 2 and not expert_family(factor.entry.name)
    if is_ordinary and settings.damping is not None:
        return False
    return measured.extremes is not None and measured.damped().status is not Status.OK
