"""The whole state of any optimiser: moments, master copies and counters."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kfac_cli
from kfac_cli.numerics.moments import moment_bound
from tests.optimisers import SHAPES, adamw, soap, with_states
from tests.support import noise, save_h5


def found(checkpoint, **options):
    return {(f.rule, f.layer) for f in kfac_cli.check(checkpoint, **options).findings}


def state_of(checkpoint, name):
    return checkpoint["optimizer"]["state"][list(checkpoint["model"]).index(name)]


def test_the_bound_is_reached_by_the_gradients_that_prove_it():
    assert moment_bound(0.9, 0.999, None) == pytest.approx(52.86, abs=0.005)
    assert moment_bound(0.95, 0.95, None) == pytest.approx(1)
    m = v = 0.0
    for t in range(20):
        g = (0.999 / 0.9) ** t
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    assert m * m / v == pytest.approx(moment_bound(0.9, 0.999, 20))


@pytest.mark.parametrize("steps", [1, 2, 30, 300])
@pytest.mark.parametrize("optimiser", [adamw, soap])
def test_a_healthy_state_is_quiet(kfac, optimiser, steps):
    Path("c.pkl").write_bytes(pickle.dumps(optimiser(steps)))
    result = kfac("check c.pkl --strict")
    assert result.code == 0
    assert result.err in ("", "note: --show-skipped lists what was skipped.\n")
    assert len(result.out.splitlines()) <= 4
    assert f"Checked {len(optimiser(1)['model'])} parameters" in result.out


def flip_a_high_bit(array, rng):
    array.view(np.uint32).flat[rng.integers(array.size)] ^= 1 << 30


def negate_an_entry(array, rng):
    array.flat[rng.integers(array.size)] *= -1


def zero(array, rng):
    array[...] = 0


DAMAGE = {
    "first-bit": lambda state, rng: flip_a_high_bit(state["exp_avg"], rng),
    "second-bit": lambda state, rng: flip_a_high_bit(state["exp_avg_sq"], rng),
    "negative": lambda state, rng: negate_an_entry(state["exp_avg_sq"], rng),
    "first-zero": lambda state, rng: zero(state["exp_avg"], rng),
    "second-zero": lambda state, rng: zero(state["exp_avg_sq"], rng),
    "swapped": lambda state, rng: state.update(
        exp_avg=state["exp_avg_sq"], exp_avg_sq=state["exp_avg"]
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("optimiser", [adamw, soap])
def test_one_spoilt_array_names_its_parameter(tmp_path, optimiser, damage):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        checkpoint = optimiser(int(rng.integers(3, 120)), seed, scale=10 ** rng.uniform(-4, -1))
        name = rng.choice(list(checkpoint["model"]))
        DAMAGE[damage](state_of(checkpoint, name), rng)
        (path := tmp_path / "c.pkl").write_bytes(pickle.dumps(checkpoint))
        findings = found(path)
        assert ("inconsistent", name) in findings
        assert {layer for _, layer in findings} == {name}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_same_in_pytorch_s_own_adamw(torch, tmp_path, damage):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(30):
        optimiser.zero_grad()
        model(torch.randn(16, 6)).square().mean().backward()
        optimiser.step()
    saved = {"model": model.state_dict(), "optimizer": optimiser.state_dict()}
    assert kfac_cli.check(saved, strict=True)
    state = saved["optimizer"]["state"][2]
    arrays = {key: value.numpy() for key, value in state.items()}
    DAMAGE[damage](arrays, np.random.default_rng(1))
    state.update({key: torch.from_numpy(value) for key, value in arrays.items()})
    torch.save(saved, tmp_path / "c.pt")
    assert found(tmp_path / "c.pt") == {("inconsistent", "2.weight")}


def test_second_moments_of_two_parameters_that_changed_places():
    checkpoint = adamw()
    one, other = state_of(checkpoint, "fc1.weight"), state_of(checkpoint, "fc3.weight")
    one["exp_avg_sq"], other["exp_avg_sq"] = other["exp_avg_sq"], one["exp_avg_sq"]
    assert found(checkpoint) == {("inconsistent", "fc1.weight"), ("inconsistent", "fc3.weight")}


def test_with_no_model_the_finding_has_the_path_of_the_state():
    optimiser = adamw()["optimizer"]
    optimiser["state"][3]["exp_avg"][0, 0] = 1e37
    result = kfac_cli.check(optimiser)
    assert [(f.name, f.layer) for f in result.findings] == [("state/3/exp_avg", None)]
    assert [row["name"] for row in result.rows if row["status"] == "error"] == ["state/3/exp_avg"]
    assert kfac_cli.check(optimiser, exclude="state/3/exp_avg")


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
def test_a_soap_factor_that_is_four_times_too_large(axes):
    checkpoint = soap(300)
    for axis in axes:
        state_of(checkpoint, "fc2.weight")["GG"][axis] *= 4
    assert found(checkpoint) == {("inconsistent", "fc2.weight")}


def test_a_first_moment_may_have_decayed_to_zero():
    checkpoint = adamw()
    state = state_of(checkpoint, "fc2.weight")
    state["exp_avg"][...] = 0
    assert found(checkpoint) == {("inconsistent", "fc2.weight")}
    state["step"] = np.array(5000, np.float32)
    assert not found(checkpoint)


@pytest.mark.parametrize(("rows", "is_wrong"), [(14, True), (24, False), (11, True)])
def test_a_weight_of_another_shape_unless_the_state_is_a_rank_s_share(rows, is_wrong):
    checkpoint = adamw()
    checkpoint["optimizer"]["param_groups"][0]["param_names"] = list(SHAPES)
    checkpoint["model"]["fc1.weight"] = noise(rows, 8)
    assert found(checkpoint) == ({("inconsistent", "fc1.weight")} if is_wrong else set())


def test_a_master_copy_rounds_to_its_weight():
    masters = {"fc.weight": noise(6, 4, dtype="f4"), "head.weight": noise(3, 6, dtype="f4")}
    saved = {name: master.astype(ml_dtypes.bfloat16) for name, master in masters.items()}
    for name, master in masters.items():
        saved[f"optimizer.state.param.{name}"] = master
        saved[f"optimizer.state.exp_avg.{name}"] = master / 100
        saved[f"optimizer.state.exp_avg_sq.{name}"] = (master / 100) ** 2
    assert kfac_cli.check(saved, strict=True)
    saved["optimizer.state.param.head.weight"] = np.roll(masters["head.weight"], 8)
    assert found(saved) == {("inconsistent", "head.weight")}


def test_a_state_that_was_saved_in_16_bits():
    checkpoint = adamw(300, scale=1e-4)
    states = checkpoint["optimizer"]["state"].values()
    for state in states:
        state["exp_avg"] = state["exp_avg"].astype(ml_dtypes.bfloat16)
    assert not found(checkpoint)
    state_of(checkpoint, "fc1.bias")["step"] = np.array(256, ml_dtypes.bfloat16)
    state = state_of(checkpoint, "fc2.weight")
    state["exp_avg_sq"] = state["exp_avg_sq"].astype(np.float16)
    assert found(checkpoint) == {("low-precision", "fc1.bias"), ("low-precision", "fc2.weight")}


def test_an_epsilon_above_the_gradients():
    assert found(adamw(scale=1e-9)) == {("flat", f"fc{i}.weight") for i in (1, 2, 3)}
    assert not found(adamw(scale=1e-5))


def test_parameters_with_no_state():
    checkpoint = adamw()
    del checkpoint["optimizer"]["state"][2]
    (finding,) = kfac_cli.check(checkpoint).findings
    assert (finding.rule, finding.severity, finding.layer) == ("missing", "warning", "fc2.weight")
    assert "1 of 4 parameters has no state" in finding.message
    checkpoint["optimizer"]["state"].clear()
    assert "no state at all" in kfac_cli.check(checkpoint).findings[0].message
    assert kfac_cli.check(checkpoint | {"step": 0}, strict=True)


MUON = {"momentum": 0.95, "ns_steps": 5}


@pytest.mark.parametrize(
    ("name", "keys", "group"),
    [
        ("Muon", ["momentum_buffer"], MUON),
        ("Muon", ["momentum_buffer"], {"momentum": 0.95, "weight_decay": 0}),
        ("SGD", ["momentum_buffer"], {"momentum": 0.9, "dampening": 0, "nesterov": False}),
        ("Dion", ["momentum", "Q"], {"algorithm": "dion"}),
    ],
)
def test_optimisers_with_one_moment(name, keys, group):
    checkpoint = with_states(lambda weight: dict.fromkeys(keys, weight / 100), group)
    result = kfac_cli.check(checkpoint, strict=True)
    assert (result.passed, [x["layout"] for x in result.to_dict()["layouts"]]) == (True, [name])
    state_of(checkpoint, "fc2.weight")[keys[0]][3, 3] = 1e37
    assert found(checkpoint) == {("inconsistent", "fc2.weight")}


def test_nanochat_keeps_a_group_s_state_with_its_first_parameter():
    state = {"momentum_buffer": noise(3, 6, 6), "second_momentum_buffer": noise(3, 6, 1) ** 2}
    optimiser = {"state": {0: state}, "param_groups": [MUON | {"params": [0, 1, 2]}]}
    assert kfac_cli.check(optimiser, strict=True)
    state["second_momentum_buffer"] *= -1
    assert found(optimiser) == {("inconsistent", None)}


def test_an_unknown_optimiser_gets_no_error_for_looking_unlike_a_covariance():
    def states(weight):
        scaled = {"exp_avg": np.sign(weight), "exp_avg_sq": np.full_like(weight, 1e-12)}
        return scaled | {"L": np.diag([1.0, -1.0]), "R": np.triu(np.ones((3, 3)))}

    result = kfac_cli.check(with_states(states, {"betas": (0.9, 0.999), "own": 1}), strict=True)
    assert result.passed
    assert all(words in str(result) for words in ("is unknown", "(L, R)", "declare its layout"))


@pytest.mark.parametrize(("size", "passes"), [(1e5, True), (1e12, False)])
def test_adopt_s_first_moment_may_be_a_gradient_over_epsilon(size, passes):
    def states(weight):
        return {
            "update_by_adopt_exp_avg_0": size * np.sign(weight),
            "update_by_adopt_exp_avg_sq_0": np.full_like(weight, 1e-6),
        }

    checkpoint = with_states(states, {"betas": (0.9, 0.99), "own": 1})
    assert kfac_cli.check(checkpoint).passed is passes


def test_a_state_with_no_layout_is_still_compared_and_can_be_measured_by_name(kfac):
    checkpoint = with_states(lambda weight: {"L": np.diag([1.0, 4.0])}, {})
    Path("c.pkl").write_bytes(pickle.dumps(checkpoint))
    assert kfac("condition c.pkl:optimizer/state/0/L --json").row["condition"] == 4
    assert len(kfac("compare c.pkl c.pkl --json").rows) == 8


def test_a_flattened_state_and_a_list_of_optimisers():
    checkpoint = adamw()
    state_of(checkpoint, "fc1.bias")["exp_avg"] *= 1e3
    group = checkpoint["optimizer"]["param_groups"][0]
    flat = dict(checkpoint["model"])
    for name in SHAPES:
        flat |= {f"optim.state.{name}.{k}": v for k, v in state_of(checkpoint, name).items()}
        flat |= {f"optim.param_groups.{name}.{k}": v for k, v in group.items() if k != "params"}
    (finding,) = kfac_cli.check(flat).findings
    assert (finding.layer, finding.name) == ("fc1.bias", "optim.state.fc1.bias.exp_avg")
    listed = {"optimizers": [soap()["optimizer"], checkpoint["optimizer"]]}
    assert [f.name for f in kfac_cli.check(listed).findings] == ["optimizers/1/state/1/exp_avg"]


def test_optax_s_trees(kfac):
    kernel = noise(5, 5)
    saved = {"params/dense/kernel": kernel, "opt_state/0/count": np.array(40)}
    saved |= {"opt_state/0/mu/dense/kernel": kernel / 100, "opt_state/0/nu/dense/kernel": kernel**2}
    save_h5("good.h5", saved)
    assert kfac("check good.h5 --strict").code == 0
    save_h5("bad.h5", saved | {"opt_state/0/mu/dense/kernel": kernel * 1e4})
    (finding,) = kfac("check bad.h5 --json").json["findings"]
    assert (finding["rule"], finding["layer"]) == ("inconsistent", "dense.kernel")


def test_the_rare_rows_of_a_vocabulary_are_not_flat():
    checkpoint = adamw()
    state = state_of(checkpoint, "fc2.weight")
    state["exp_avg"][2:] *= 1e-8
    state["exp_avg_sq"][2:] *= 1e-16
    assert not found(checkpoint)


def test_a_model_alone_gets_no_warning_for_its_square_weights():
    model = adamw()["model"]
    assert kfac_cli.check(model, allow_empty=True, strict=True)
    model["fc2.weight"][0, 0] = np.nan
    assert [f.rule for f in kfac_cli.check(model, allow_empty=True).findings] == ["non-finite"]


@pytest.mark.parametrize("params", [np.arange(4), [np.array(i) for i in range(4)]])
def test_a_groups_parameters_may_be_listed_in_arrays(params):
    checkpoint = adamw()
    checkpoint["optimizer"]["param_groups"][0]["params"] = params
    assert found(checkpoint) == set()
    state_of(checkpoint, "fc2.weight")["exp_avg"][0, 0] = 5
    assert found(checkpoint) == {("inconsistent", "fc2.weight")}


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_adam_needs_both_moments(key):
    checkpoint = adamw()
    del state_of(checkpoint, "fc2.weight")[key]
    assert found(checkpoint) == {("inconsistent", "fc2.weight")}


def test_a_state_of_nothing_but_zeros_is_one_error():
    assert found(adamw(50, scale=0)) == {("inconsistent", "fc1.weight")}
    assert found(adamw(2, scale=0)) == set()
    assert found(adamw(50, scale=0), select="fc2.*") == set()


def test_a_mask_token_is_trained_and_may_not_be_infinite():
    checkpoint = adamw()
    checkpoint["model"]["mask_token"] = np.full((1, 1, 8), -np.inf, np.float32)
    assert [f.name for f in kfac_cli.check(checkpoint).findings] == ["model/mask_token"]
