"""A layout states a law only where it holds in the library's real states."""

import numpy as np
import pytest

from kfac_cli.model.laws import Laws
from kfac_cli.sources.opening import Sources
from tests.support import DATA, Call, save_checkpoint, shampoo, soap, tensor

TRACES = Laws(equal_traces=True)
BOTH = Laws(equal_traces=True, moment_sums_to_trace=True)


def laws_of(source):
    with Sources() as sources:
        return {layer.laws for layer in sources.one(source).layers if len(layer.covariances) > 1}


@pytest.mark.parametrize(
    ("file", "laws"),
    [
        ("soap_default", BOTH),
        ("heavyball_soap", TRACES),
        ("distributed-shampoo_root_inverse", TRACES),
        ("distributed-shampoo_eigendecomposed", TRACES),
        ("distributed-shampoo_eigenvalue_corrected", BOTH),
        ("pytorch_optimizer_shampoo", Laws()),
    ],
)
def test_the_laws_hold_in_real_states(file, laws):
    path = DATA / "optimisers" / f"{file}.pt"
    assert laws_of(path) == {laws}
    with Sources() as sources:
        for layer in sources.one(path).layers:
            traces = [np.einsum("...ii", f.array.read()).sum() for f in layer.covariances]
            if traces and layer.laws.equal_traces:
                assert max(traces) == pytest.approx(min(traces), rel=1e-5)
            if traces and layer.laws.moment_sums_to_trace:
                assert layer.corrected.array.read().sum() == pytest.approx(traces[0], rel=0.1)


def test_a_fork_of_soap_has_no_laws():
    saved = soap(20)
    group = saved["param_groups"][0]
    group |= {"precondition_1d": False, "betas": (0.9, 0.99)}
    assert laws_of(saved) == {TRACES}
    assert laws_of(saved | {"param_groups": [group | {"init_factor": 0.1}]}) == {Laws()}
    saved["state"][0]["inv_roots"] = [np.ones(12), np.ones(9)]
    assert laws_of(saved) == {Laws()}


@pytest.mark.parametrize(("kind", "laws"), [("RootInv", TRACES), ("RootInvKL", Laws())])
def test_only_its_config_tells_shampoo_from_kl_shampoo(tmp_path, kind, laws):
    saved = shampoo(10)
    assert laws_of(saved) == {Laws()}
    arrays = saved["state"][0]["block_0"]["shampoo"]
    for key in arrays:
        arrays[key] = [tensor(matrix) for matrix in arrays[key]]
    config = Call(f"types.{kind}ShampooPreconditionerConfig", state={"use_trace_scaling": False})
    saved["param_groups"][0]["preconditioner_config"] = config
    save_checkpoint(tmp_path / "state.pt", saved)
    assert laws_of(tmp_path / "state.pt") == {laws}
