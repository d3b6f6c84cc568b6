"""From a layer's sums to its Kronecker factors, and to EK-FAC's bases and eigenvalues."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kfac_cli.choices import Approximation, Normalize
from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.accumulate import Range, Sums
from kfac_cli.numerics.precision import narrow
from kfac_cli.numerics.solvers.dense import eigenpairs
from kfac_cli.samples.embedding import Lookups
from kfac_cli.samples.examples import Basis
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.spelling import option

Runner = Callable[[Sequence[Range[Sums]]], Sums]
CORRECTED = "corrected_eigenvalues"


def require_grad_scale(scale: float) -> None:
    require_range("grad_scale", scale)
    if not scale:
        raise InvalidParameterError(
            f"{option('grad_scale', 0)} would make G zero. Use N for a mean loss."
        )


def decomposed(stack: Floats) -> tuple[Floats, Floats | None]:
    """Ascending eigenvalues [k, n] and eigenvectors of a stack. Diagonals [k, n] need none."""
    if stack.ndim == 2:
        return stack, None
    values, vectors = zip(*map(eigenpairs, narrow(stack, "float64", "a factor")), strict=True)
    return np.stack(values), np.stack(vectors)


class Method(NamedTuple):
    normalize: Normalize = Normalize.SAMPLES
    grad_scale: float = 1.0
    approximation: Approximation = Approximation.EXPAND
    ekfac: bool = False

    @property
    def reduce(self) -> bool:
        return self.approximation is Approximation.REDUCE

    def names(self, layer: LayerSamples) -> list[str]:
        """Those of its results. A diagonal A is its own eigenbasis."""
        names = ["A", "G", "QA", "QG", CORRECTED][: 5 if self.ekfac else 2]
        if isinstance(layer, Lookups):
            return ["A_diagonal", *(name for name in names[1:] if name != "QA")]
        return names

    def tasks(self, layer: LayerSamples) -> list[Range[Sums]]:
        return layer.reduced_tasks() if self.reduce else layer.factor_tasks()

    @np.errstate(all="ignore")
    def results(self, layer: LayerSamples, run: Runner) -> dict[str, Floats]:
        """Matrices for one group, and stacks for several."""
        over_a, over_g = layer.divisors(self.normalize, self.reduce)
        a, g = run(self.tasks(layer)).terms
        a /= over_a
        g *= self.grad_scale * self.grad_scale
        g /= over_g
        found = [a, g]
        if self.ekfac:
            basis = Basis(decomposed(a)[1], decomposed(g)[1])
            (corrected,) = run(layer.square_tasks([basis])).terms
            corrected *= self.grad_scale * self.grad_scale / layer.terms
            found += [*(q for q in basis if q is not None), corrected]
        stacks = zip(self.names(layer), found, strict=True)
        return {name: x if layer.groups > 1 else x[0] for name, x in stacks}
