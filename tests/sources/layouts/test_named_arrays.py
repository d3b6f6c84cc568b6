"""An optimiser's state in a file that holds only named arrays, such as .npz or safetensors."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.optimisers import adamw, soap
from tests.support import gram, save_h5


def flattened(saved, separator, path=()):
    """The arrays and numbers under `saved`, by their joined keys."""
    if isinstance(saved, dict):
        children = saved.items()
    elif isinstance(saved, list) and isinstance(saved[0], dict | np.ndarray):
        children = enumerate(saved)
    else:
        return {separator.join(path): np.asarray(saved, order="C")}
    arrays = {}
    for key, child in children:
        arrays |= flattened(child, separator, (*path, str(key)))
    return arrays


def save_each_way(arrays):
    np.savez("f.npz", **arrays)
    save_file(arrays, "f.safetensors")
    save_h5("f.h5", arrays)
    Path("f.pkl").write_bytes(pickle.dumps(arrays))
    return "f.npz", "f.safetensors", "f.h5", "f.pkl"


@pytest.mark.parametrize("separator", [".", "/"])
@pytest.mark.parametrize("with_groups", [True, False])
def test_soap_is_judged_as_soap(kfac, separator, with_groups):
    optimiser = soap()["optimizer"]
    if not with_groups:
        del optimiser["param_groups"]
    for path in save_each_way(flattened(optimiser, separator)):
        assert kfac("check --strict", path).code == 0
        assert len(kfac("condition --json", path).rows) == 6

    optimiser["state"][1]["Q"][0] *= 2
    basis = separator.join(["state", "1", "Q", "0"])
    for path in save_each_way(flattened(optimiser, separator)):
        assert list(kfac("check --json", path).findings) == [("not-orthogonal", basis)]


def test_soap_s_states_alone_have_only_their_factors_judged(kfac):
    for path in save_each_way(flattened(soap()["optimizer"]["state"], ".")):
        result = kfac("check --strict", path)
        assert result.code == 0
        assert "Checked 6 factors" in result.out


def test_adam_with_dotted_keys_is_judged(kfac):
    checkpoint = adamw()
    del checkpoint["optimizer"]["param_groups"]
    checkpoint["optimizer"]["state"][2]["exp_avg_sq"][0, 0] = -1
    for path in save_each_way(flattened(checkpoint, ".")):
        findings = kfac("check --json", path).findings
        assert list(findings) == [("inconsistent", "optimizer.state.2.exp_avg_sq")]


def test_a_group_that_lost_its_list_of_names_is_no_parameter(kfac):
    checkpoint = soap()
    states = dict(zip(checkpoint["model"], checkpoint["optimizer"]["state"].values(), strict=True))
    np.savez("f.npz", **flattened({"state": states, "param_groups": [{"lr": 0.1}]}, "/"))
    assert kfac("check f.npz --strict").code == 0


def test_factors_in_an_unknown_state_with_dotted_keys_are_still_judged(kfac):
    state = {"exp_avg": np.ones((4, 3)), "left": -gram(4)}
    np.savez("f.npz", **flattened({"state": {0: state}}, "."))
    assert list(kfac("check f.npz --json").findings) == [("indefinite", "state.0.left")]
