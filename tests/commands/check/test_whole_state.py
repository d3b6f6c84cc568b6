"""States that have lost an array or do not fit their weight, and those that only look so."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import kfac_cli
from kfac_cli.numerics.moments import peak_bound
from tests.optimisers import adamw, soap, with_states
from tests.support import noise, save_run, shampoo

PYTORCH = [
    ("Adam", {"amsgrad": True}),
    ("NAdam", {}),
    ("RAdam", {}),
    ("Adamax", {}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.9, "centered": True}),
    ("Adagrad", {}),
    ("Adadelta", {}),
    ("Adafactor", {}),
]


def errors(checkpoint, **options):
    findings = kfac_cli.check(checkpoint, **options).findings
    return {(f.rule, f.layer) for f in findings if f.severity == "error"}


def trained(torch, name, options, steps=5):
    """Return a checkpoint of PyTorch's own optimiser, whose state 0 is that of `0.weight`."""
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3))
    optimiser = getattr(torch.optim, name)(model.named_parameters(), **options)
    for _ in range(steps):
        optimiser.zero_grad()
        model(torch.randn(8, 6)).square().mean().backward()
        optimiser.step()
    return {"model": model.state_dict(), "optimizer": optimiser.state_dict()}


@pytest.mark.parametrize(("name", "options"), PYTORCH)
def test_each_array_of_pytorch_s_optimisers_lost_or_cut(torch, name, options):
    healthy = trained(torch, name, options)
    assert kfac_cli.check(healthy, strict=True)
    for key, array in healthy["optimizer"]["state"][0].items():
        if array.ndim:
            checkpoint = copy.deepcopy(healthy)
            state = checkpoint["optimizer"]["state"][0]
            state[key] = array[:7, :5].clone()
            assert errors(checkpoint) == {("inconsistent", "0.weight")}, key
            del state[key]
            assert errors(checkpoint) == {("inconsistent", "0.weight")}, key


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_an_adam_that_lost_a_moment_is_not_called_unknown(key):
    checkpoint = adamw()
    del checkpoint["optimizer"]["state"][2][key]
    assert errors(checkpoint) == {("inconsistent", "fc2.weight")}
    assert "is unknown" not in str(kfac_cli.check(checkpoint))


@pytest.mark.parametrize("key", ["Q", "GG", "exp_avg", "exp_avg_sq"])
def test_soap_needs_all_its_arrays(key):
    checkpoint = soap()
    del checkpoint["optimizer"]["state"][1][key]
    assert errors(checkpoint) == {("inconsistent", "fc2.weight")}


def test_soap_keeps_no_factor_for_a_wide_axis_and_a_fork_may_keep_other_things():
    checkpoint = soap()
    group = checkpoint["optimizer"]["param_groups"][0]
    state = checkpoint["optimizer"]["state"][1]
    state["Q"][0] = []
    assert errors(checkpoint)
    state["GG"][0] = []
    assert not errors(checkpoint)
    del state["GG"], state["Q"]
    group["max_precond_dim"] = 11
    assert not errors(checkpoint)
    group["max_precond_dim"] = 12
    assert errors(checkpoint)
    state["z"] = state.pop("exp_avg")
    assert not errors(checkpoint)


def eyes(weight):
    return [np.eye(n) / n for n in weight.shape]


def bases(weight):
    return [np.eye(n) for n in weight.shape]


LIBRARIES = {
    "SPlus": (
        lambda w: {"momentum": w, "ema": w, "sides": eyes(w), "q_sides": bases(w)},
        {"ema_rate": 0.999, "nonstandard_constant": 1e-3, "max_dim": 100},
    ),
    "Kron": (
        lambda w: {"momentum_buffer": w, "Q": bases(w), "update_counter": 0},
        {"max_size_triangular": 100},
    ),
    "Dion": (lambda w: {"momentum": w, "Q": w.T}, {"algorithm": "dion", "mu": 0.95}),
    "NVIDIA": (
        lambda w: (
            {"exp_avg": w, "exp_avg_sq": w * w}
            | dict(zip(["L", "R", "Q_L", "Q_R"], eyes(w) + bases(w), strict=False))
        ),
        {"shampoo_beta": 0.95},
    ),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_other_libraries_need_theirs(library):
    healthy = with_states(*LIBRARIES[library])
    healthy["optimizer"]["param_groups"][0]["param_names"] = list(healthy["model"])
    assert not errors(healthy)
    for key in healthy["optimizer"]["state"][2].keys() - {"update_counter"}:
        checkpoint = copy.deepcopy(healthy)
        del checkpoint["optimizer"]["state"][2][key]
        assert errors(checkpoint) == {("inconsistent", "fc2.weight")}, key


@pytest.mark.parametrize("key", ["factor_matrices", "inv_factor_matrices", "filtered_grad"])
def test_a_block_of_distributed_shampoo_needs_its_arrays(key):
    optimiser = shampoo(20)
    optimiser["param_groups"][0]["grafting_config"] = None
    block = optimiser["state"][0]["block_0"]
    block["filtered_grad"] = noise(12, 9) / 100
    assert not errors(optimiser)
    del (block if key in block else block["shampoo"])[key]
    assert errors(optimiser) == {("inconsistent", None)}


def test_history_passes_over_a_checkpoint_that_lost_a_basis(tmp_path):
    checkpoints = {step: soap(step) for step in (100, 200, 300)}
    for step, checkpoint in checkpoints.items():
        for weight in checkpoint["model"].values():
            weight += 0.01 * noise(*weight.shape, seed=step)
    del checkpoints[300]["optimizer"]["state"][1]["Q"]
    save_run(tmp_path / "run", checkpoints)
    assert kfac_cli.history(tmp_path / "run").last_good == 200


@pytest.mark.parametrize("groups", [[[0, 1, 2, 3]], [[0, 2, 3], [1]]])
@pytest.mark.parametrize(("name", "shape"), [("fc3.weight", (6, 12)), ("fc1.weight", (12, 5))])
def test_a_weight_that_was_resized_is_found_without_names(name, shape, groups):
    checkpoint = adamw()
    (group,) = checkpoint["optimizer"]["param_groups"]
    checkpoint["optimizer"]["param_groups"] = [group | {"params": own} for own in groups]
    assert not errors(checkpoint)
    checkpoint["model"][name] = noise(*shape)
    assert errors(checkpoint) == {("inconsistent", name)}


def test_names_in_the_wrong_order_are_suspected_before_the_checkpoint(kfac):
    checkpoint = adamw()
    Path("c.pkl").write_bytes(pickle.dumps(checkpoint))
    Path("right").write_text("\n".join(checkpoint["model"]))
    Path("wrong").write_text("\n".join(reversed(checkpoint["model"])))
    assert kfac("check c.pkl --names right").code == 0
    result = kfac("check c.pkl --names wrong")
    assert (result.code, "First check that --names lists" in result.out) == (1, True)

    checkpoint["model"]["fc3.weight"] = noise(6, 12)
    assert "First check" not in str(kfac_cli.check(checkpoint))


@pytest.mark.parametrize("head", [None, (7, 5), (8, 12)], ids=["outside", "unlike", "share"])
def test_a_state_that_may_rightly_fit_no_weight_gets_a_note(head):
    checkpoint = adamw()
    assert "no saved weight fits" not in str(kfac_cli.check(checkpoint))
    del checkpoint["model"]["fc3.weight"]
    if head:
        checkpoint["model"]["fc3.weight"] = noise(*head)
    result = kfac_cli.check(checkpoint, strict=True)
    assert result.passed
    assert "no saved weight fits the state optimizer/state/3 (4x12)" in str(result)


def test_adamax_s_bound_is_reached_by_gradients_that_decay_with_its_maximum():
    m = u = 0.0
    for t in range(400):
        g = 0.95**t
        m, u = 0.9 * m + 0.1 * g, max(0.95 * u, g)
    assert m / u == pytest.approx(peak_bound(0.9, 0.95))


@pytest.mark.parametrize("where", [..., (2, 3)])
def test_adamax_s_maximum_cannot_be_zero_beside_a_first_moment(torch, where):
    checkpoint = trained(torch, "Adamax", {})
    checkpoint["optimizer"]["state"][0]["exp_inf"][where] = 0
    assert errors(checkpoint) == {("inconsistent", "0.weight")}


def test_large_factors_under_a_shared_counter_get_a_note():
    checkpoint = soap(300)
    checkpoint["optimizer"]["param_groups"][0]["step"] = 301
    for state in checkpoint["optimizer"]["state"].values():
        del state["step"]
    assert "far larger" not in str(kfac_cli.check(checkpoint))
    for factor in checkpoint["optimizer"]["state"][1]["GG"]:
        factor *= 100
    result = kfac_cli.check(checkpoint, strict=True)
    assert result.passed
    assert "the factors of fc2.weight are far larger" in str(result)
