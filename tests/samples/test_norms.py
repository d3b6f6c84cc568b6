"""A norm layer's curvature, against each example's gradient from autograd."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kfac_cli.errors import DimensionMismatchError
from kfac_cli.model import arrays
from kfac_cli.model.arrays import InMemory
from kfac_cli.numerics.accumulate import run_here
from kfac_cli.samples.norms import ByChannel, ByGroup, ByPosition, NormSamples, norm_batch

EPS = 1e-3


def make_layer(torch, kind, inputs):
    """Return a layer whose scale is partly 0, its channel axis, and how it standardises."""
    nn = torch.nn
    if kind == "batch":
        moments = ByChannel(inputs.mean((0, 2)), inputs.var((0, 2)) + EPS)
        layer, axis, standardisation = nn.BatchNorm1d(6, EPS), 1, moments
    elif kind == "group":
        layer, axis, standardisation = nn.GroupNorm(2, 6, EPS), 1, ByGroup(2, EPS)
    elif kind == "layer":
        layer, axis, standardisation = nn.LayerNorm(40, EPS), -1, ByPosition(EPS)
    else:
        layer, axis, standardisation = nn.RMSNorm(40, EPS), -1, ByPosition(EPS, centred=False)
    layer.weight.data[::2] = 0
    return layer.double(), axis, standardisation


def example_gradients(torch, layer, inputs, grads):
    """Return [N, C, k]: the gradient of each example's share of the loss."""
    shares = (layer(torch.tensor(inputs)) * torch.tensor(grads)).sum(dim=(1, 2))
    parameters = list(layer.parameters())
    each = [torch.autograd.grad(share, parameters, retain_graph=True) for share in shares]
    return np.array([torch.stack(pair, dim=1).numpy() for pair in each])


@pytest.mark.parametrize("block", [arrays.BLOCK, 8], ids=["whole", "in chunks"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", ["batch", "group", "layer", "rms"])
def test_curvature_is_that_of_autograds_gradients(torch, monkeypatch, kind, masked, block):
    monkeypatch.setattr(arrays, "BLOCK", block)
    rng = np.random.default_rng(0)
    inputs = 3 + 2 * rng.standard_normal((5, 6, 40))
    grads = rng.standard_normal(inputs.shape)
    layer, axis, standardisation = make_layer(torch, kind, inputs)
    batch = norm_batch(InMemory(inputs), InMemory(grads), axis)
    real_examples = 5
    if masked:
        mask = rng.random(batch.grid) < 0.7
        mask[2] = False
        real_examples = 4
        batch = batch.masked(InMemory(mask))
        grads = grads * np.expand_dims(mask, axis)
    samples = NormSamples([batch], standardisation, shift=kind != "rms")

    each = example_gradients(torch, layer, inputs, grads)
    expected = np.einsum("nci,ncj->cij", each, each) / real_examples
    assert_allclose(samples.curvature(run_here, grad_scale=3), 9 * expected, atol=1e-10)
    assert_allclose(run_here(samples.tasks()).terms[1], each.sum(axis=0), atol=1e-10)


def test_groups_must_divide_the_channels():
    ones = InMemory(np.ones((2, 6, 3)))
    with pytest.raises(DimensionMismatchError, match="6 channels, which 4 groups"):
        NormSamples([norm_batch(ones, ones, 1)], ByGroup(4, EPS))
