"""Takes the eigenvalues of the subjects of `condition` and `spectrum`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from kfac_cli.choices import DampingMode
from kfac_cli.commands.measure.options import Measuring
from kfac_cli.measuring.jobs import failed, measuring, own_damping, run_each
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Entry, Layer
from kfac_cli.numerics.spectra.damping import KroneckerProduct
from kfac_cli.numerics.spectra.measure import measure_diagonal
from kfac_cli.numerics.spectra.measurements import Conditioning, Measurements
from kfac_cli.refusals import describe_asymmetry
from kfac_cli.report.remarks import Remark, Skipped
from kfac_cli.runtime.workers import Job, Workers


class MeasuredLayer(NamedTuple):
    """A layer, the measurements of its A and G, and the mode in which it is damped."""

    layer: Layer
    product: KroneckerProduct
    mode: DampingMode

    @property
    def size(self) -> int:
        """The width of G (x) A, which is out * in."""
        return self.product.a.profile.size * self.product.g.profile.size

    def under(self, damping: Damping) -> Conditioning:
        """Return the condition number and the extreme eigenvalues of the damped G (x) A."""
        return self.product.damped(self.product.shifts(damping, self.mode))


def measure_layers(
    layers: Sequence[Layer], options: Measuring, workers: Workers, complete: bool = False
) -> tuple[list[MeasuredLayer], list[Remark]]:
    """Return the layers whose A and G could both be measured, and the errors of the others.

    With `complete`, every eigenvalue is found, and not only the extremes.
    """
    damping = options.given_damping()
    jobs = {}
    for layer in layers:
        least = own_damping(damping, options.damping_mode or layer.mode)
        for entry in (layer.a, layer.g):
            jobs[entry] = measuring(entry, least, precision=options.precision, complete=complete)
    factors, remarks = run_each(jobs, workers)

    # A layer's eigenvalues are the products of its factors' only if those are symmetric.
    for entry, factor in list(factors.items()):
        if factor.singular_values is not None:
            del factors[entry]
            message = describe_asymmetry(entry.array.label, factor.profile.asymmetry)
            remarks += failed(entry, message)

    measured = []
    for layer in layers:
        if layer.a in factors and layer.g in factors:
            product = KroneckerProduct(factors[layer.a], factors[layer.g])
            measured.append(MeasuredLayer(layer, product, options.damping_mode or layer.mode))
        else:
            reason = "its partner could not be measured."
            remarks += [Skipped(*entry.key, reason) for entry in (layer.a, layer.g)]
    return measured, remarks


def measure_singles(
    entries: Iterable[Entry], options: Measuring, workers: Workers, complete: bool = False
) -> tuple[dict[Entry, Measurements], list[Remark]]:
    """Return the measurements of `Subjects.singles`, and the errors of those that have none.

    With `complete`, every eigenvalue is found, and a matrix that is not symmetric is not damped.
    """
    if not options.layers:
        damping = NO_DAMPING if complete else options.given_damping() or NO_DAMPING
        return measure_factors(entries, damping, options.precision, workers, complete)
    jobs = {}
    for entry in entries:
        task = partial(measure_diagonal, entry.array, options.precision, complete)
        jobs[entry] = Job(task, entry.array.label)
    return run_each(jobs, workers)


def measure_factors(
    entries: Iterable[Entry],
    damping: Damping,
    precision: str | None,
    workers: Workers,
    complete: bool = False,
) -> tuple[dict[Entry, Measurements], list[Remark]]:
    """Return the measurements of factors that will get `damping`, and the errors of the rest."""
    jobs = {
        entry: measuring(entry, damping, precision=precision, complete=complete)
        for entry in entries
    }
    return run_each(jobs, workers)
