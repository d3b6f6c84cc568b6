"""PyTorch's tensors and live optimisers as sources."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kfac_cli as k
from kfac_cli.model import arrays
from tests.support import DATA, gram, noise


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_tensor_gives_what_its_file_does(kfac, torch, dtype):
    tensor = torch.tensor(gram(20, 5)).to(getattr(torch, dtype)).requires_grad_()
    torch.save(source := {"fc": {"A": tensor.T, "G": torch.nn.Parameter(tensor)}}, "f.pt")
    for name in ("inspect", "condition", "spectrum", "check"):
        rows = getattr(k, name)(source).to_dict()["rows"]
        assert [row | {"source": "f.pt"} for row in rows] == kfac(name, "f.pt", "--json").rows
    k.testing.assert_close(source, "f.pt", atol=0)


def test_the_arithmetic_takes_tensors(torch):
    x = torch.tensor(noise(8, 3), dtype=torch.bfloat16, requires_grad=True)
    exact = x.detach().double().numpy()
    a, _ = k.kronecker_factors(x, x)
    assert a.dtype == np.float32
    assert_allclose(a, exact.T @ exact / 8, rtol=1e-6)
    assert k.frobenius_norm(x) == pytest.approx(np.linalg.norm(exact))
    with pytest.raises(k.InvalidParameterError, match="to_dense"):
        k.trace(torch.eye(2).to_sparse())


@pytest.mark.parametrize("dump", ["soap/optimizer.pt"])
def test_a_live_optimiser_gives_the_rows_of_its_saved_state(kfac, torch, dump):
    saved = torch.load(DATA / dump, weights_only=False)
    weights = [torch.nn.Parameter(state["exp_avg"].clone()) for state in saved["state"].values()]
    optimizer = torch.optim.Optimizer(weights, {})
    optimizer.load_state_dict(saved)
    rows = [row | {"source": str(DATA / dump)} for row in k.check(optimizer).rows]
    assert rows == kfac("check --json", DATA / dump).rows


def test_a_device_is_read_a_block_at_a_time(torch, monkeypatch):
    copied, cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(arrays, "BLOCK", 100)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: copied.append(t.numel()) or cpu(t))
    assert k.check({"A": torch.eye(30), "G": torch.eye(40), "w": torch.ones(40, 30)}).passed
    assert (max(copied) <= 100, sum(copied)) == (True, 900 + 1600 + 1200)


def test_a_tensor_without_values_is_named(torch):
    result = k.check({"m": torch.eye(2, device="meta"), "good": torch.eye(2)})
    assert (result.passed, "meta tensor" in result.errors[0]) == (False, True)
