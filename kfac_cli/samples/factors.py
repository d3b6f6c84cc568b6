"""From a layer's sums to its Kronecker factors, and to EK-FAC's bases and eigenvalues."""

from typing import NamedTuple

import numpy as np

from kfac_cli.choices import Approximation, Normalize
from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.accumulate import Range, Sums
from kfac_cli.numerics.precision import narrow
from kfac_cli.numerics.solvers.dense import eigenpairs
from kfac_cli.samples.embedding import EmbeddingSamples
from kfac_cli.samples.examples import Basis
from kfac_cli.samples.norms import CURVATURE
from kfac_cli.samples.recorded import ScaleSamples
from kfac_cli.samples.statistics import LayerSamples, Runner
from kfac_cli.spelling import option

CORRECTED = "corrected_eigenvalues"


class Eigenpairs(NamedTuple):
    """The eigendecomposition of each group's factor."""

    values: Floats  # [groups, k]
    vectors: Floats | None  # [groups, d, k]; None for a diagonal, which is its own eigenbasis


def require_grad_scale(scale: float) -> None:
    """Raise unless `scale` is finite and not zero."""
    require_range("grad_scale", scale)
    if not scale:
        raise InvalidParameterError(
            f"{option('grad_scale', 0)} would make G zero. Use N for a mean loss."
        )


def decompose(stack: Floats) -> Eigenpairs:
    """Return the eigenpairs of matrices [groups, d, d], ascending, or of diagonals [groups, d]."""
    if stack.ndim == 2:
        return Eigenpairs(stack, None)
    by_group = [eigenpairs(matrix) for matrix in narrow(stack, "float64", "a factor")]
    values, vectors = zip(*by_group, strict=True)
    return Eigenpairs(np.stack(values), np.stack(vectors))


class Method(NamedTuple):
    """How factors are made from samples. The gradients are first multiplied by `grad_scale`."""

    normalize: Normalize = Normalize.SAMPLES
    grad_scale: float = 1.0
    approximation: Approximation = Approximation.EXPAND
    ekfac: bool = False

    @property
    def reduce(self) -> bool:
        """Return whether an example's positions are merged into one sample first."""
        return self.approximation is Approximation.REDUCE

    @property
    def by_example(self) -> bool:
        """Return whether the results depend on which samples belong to one example."""
        return self.reduce or self.ekfac

    def names(self, layer: LayerSamples) -> list[str]:
        """Return the names of the arrays that `results` gives for `layer`, in order."""
        if isinstance(layer, ScaleSamples):
            return [CURVATURE]
        if isinstance(layer, EmbeddingSamples):
            return ["A_diagonal", "G", "QG", CORRECTED] if self.ekfac else ["A_diagonal", "G"]
        return ["A", "G", "QA", "QG", CORRECTED] if self.ekfac else ["A", "G"]

    def tasks(self, layer: LayerSamples) -> list[Range[Sums]]:
        """Return the tasks that merge to the sums behind A and G."""
        return layer.reduced_tasks() if self.reduce else layer.factor_tasks()

    @np.errstate(all="ignore")
    def results(
        self, layer: LayerSamples, run: Runner, dtype: str = "float64"
    ) -> dict[str, Floats]:
        """Return A [in, in] and G [out, out] by name. With several groups each is a stack.

        They are float64, and as exact as their being saved in `dtype` calls for.

        EK-FAC adds their eigenvectors QA and QG, and the corrected eigenvalues [out, in], which
        are mean_n (QG^T D[n] QA)^2. An Embedding has A_diagonal [V] in place of A, and no QA.
        A norm layer has F alone, whatever the method.
        """
        if isinstance(layer, ScaleSamples):
            return {CURVATURE: layer.curvature(run, self.grad_scale)}
        divisors = layer.divisors(self.normalize, self.reduce)
        squared_scale = self.grad_scale * self.grad_scale
        if self.by_example:
            a, g = run(self.tasks(layer)).terms
        else:
            a, g = layer.factor_sums(run, dtype)
        a /= divisors.a
        g *= squared_scale
        g /= divisors.g
        stacks = [a, g]
        if self.ekfac:
            basis = Basis(decompose(a).vectors, decompose(g).vectors)
            (corrected,) = run(layer.square_tasks([basis])).terms
            corrected *= squared_scale / layer.examples_or_rows
            stacks += [vectors for vectors in basis if vectors is not None]
            stacks.append(corrected)
        if layer.groups == 1:
            stacks = [stack[0] for stack in stacks]
        return dict(zip(self.names(layer), stacks, strict=True))
