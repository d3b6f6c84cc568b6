"""Real and healthy states of the optimisers that keep curvature, and faults planted in them."""

import numpy as np
import pytest

import kfac_cli
from kfac_cli.sources.opening import Sources
from tests.support import DATA, gram, soap

STATES = DATA / "libraries"


def errors(source):
    findings = kfac_cli.check(source).findings
    return [(finding.rule, finding.name) for finding in findings if finding.severity == "error"]


def curvature(source):
    """The libraries' names, and how many factors and derived arrays they have."""
    with Sources() as sources:
        snapshot = sources.one(source)
        factors = sum(len(layer.covariances) for layer in snapshot.layers)
        derived = sum(len(layer.derived) for layer in snapshot.layers)
        return [library.name for library in snapshot.libraries], factors, derived


@pytest.mark.parametrize("path", sorted(STATES.iterdir()), ids=lambda path: path.stem)
def test_healthy_states_pass(path):
    assert errors(path) == []


@pytest.mark.parametrize(
    ("file", "library", "factors", "derived"),
    [
        # The model has five matrices and two biases.
        ("emerging_optimizers_kl_soap.pt", "Emerging-Optimizers", 10, 25),
        ("splus.pt", "SPlus", 10, 10),
        ("pytorch_optimizer_splus.pt", "SPlus", 10, 10),
        ("timm_kron.pt", "timm", 0, 12),
        ("klsoap.pt", "pytorch_optimizer", 10, 15),
        ("kfac_jax_multi_device.pkl", "kfac-jax", 4, 4),
    ],
)
def test_all_the_curvature_is_found(file, library, factors, derived):
    assert curvature(STATES / file) == ([library], factors, derived)


@pytest.mark.parametrize(
    ("file", "path", "change", "rule"),
    [
        ("emerging_optimizers_kl_soap.pt", "eigvals_L", lambda w: 2 * w, "wrong-eigenvalues"),
        ("splus.pt", "q_sides/0", lambda q: q.roll(1, 0), "wrong-basis"),
        ("pytorch_optimizer_splus.pt", "q_sides/0", lambda q: q.roll(1, 0), "wrong-basis"),
        ("timm_kron.pt", "Q/0", lambda q: q.triu(1), "wrong-inverse"),
        ("dash.pt", "blocks/0/inverse_roots/1", lambda x: x @ x, "wrong-inverse"),
        ("heavyball_lather.pt", "0/scale_by_lather_Q_basis_5/0", lambda q: 2 * q, "not-orthogonal"),
    ],
)
def test_a_planted_fault_is_named(torch, file, path, change, rule):
    saved = torch.load(STATES / file, weights_only=False)
    array = saved["optimizer"]["state"][0]
    for key in path.split("/"):
        array = array[int(key) if key.isdecimal() else key]
    array.copy_(change(array))
    assert errors(saved) == [(rule, f"optimizer/state/0/{path}")]


def test_an_unused_cache_is_listed_as_skipped(kfac):
    result = kfac("check --json", STATES / "heavyball_psgd_cached.pt")
    reasons = [row["reason"] for row in result.json["skipped"] if "Q_cache" in row["name"]]
    assert len(reasons) == 13
    assert all("uninitialised memory" in reason for reason in reasons)


def test_a_cache_in_use_is_searched(torch):
    saved = torch.load(STATES / "heavyball_psgd_cached.pt", weights_only=False)
    saved["optimizer"]["param_groups"][0]["is_cached"] = True
    assert ("non-finite", "optimizer/state/2/0/scale_by_psgd_Q_cache_4/1") in errors(saved)


def test_a_second_moment_that_was_lost_is_not_taken_for_an_unused_one():
    saved = soap(23)
    saved["state"][0]["exp_avg_sq"] *= 0
    assert ("wrong-eigenvalues", "state/0/exp_avg_sq") in errors(saved)


def test_kfac_jax_factors_are_averaged_over_devices():
    stacks = [np.stack([gram(n, seed=0), gram(n, seed=1)]) for n in (4, 3)]
    block = {"factors": [{"value": stack, "weight": np.ones(2)} for stack in stacks]}
    state = {"estimator_state": {"blocks_states": [block]}, "damping": np.full(2, 0.5)}
    state |= {"step_counter": np.full(2, 7), "velocities": {"fc": {"w": np.ones((2, 4, 3))}}}
    with Sources() as sources:
        (layer,) = sources.one(state).layers
        assert (layer.model_name, layer.library.damping, layer.schedule.step) == ("fc", 0.5, 7)
        np.testing.assert_allclose(layer.a.array.read(), (stacks[0][0] + stacks[0][1]) / 2)


@pytest.mark.parametrize("with_groups", [True, False])
@pytest.mark.parametrize("name", ["fc.weight", "layers.0.attn.Q.weight"])
def test_flattened_keys_are_nested(name, with_groups):
    flat = {}
    for axis in (0, 1):
        flat[f"optimizer.state.{name}.sides.{axis}"] = np.eye(3)
        flat[f"optimizer.state.{name}.q_sides.{axis}"] = np.eye(3)
    if with_groups:
        flat[f"optimizer.param_groups.{name}.lr"] = 0.1
    with Sources() as sources:
        (layer,) = sources.one(flat).layers
        assert (layer.library.name, layer.model_name, len(layer.derived)) == ("SPlus", name, 2)
