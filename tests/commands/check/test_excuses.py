"""A zero factor passes only where the checkpoint shows why it is healthy, and a note says so."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.support import DATA, gram, noise, soap


def outcome(kfac, tree):
    Path("state.pkl").write_bytes(pickle.dumps(tree))
    findings = kfac("check state.pkl --damping 1e-3 --json").json["findings"]
    zeros = {finding["layer"] for finding in findings if finding["rule"] == "zero"}
    return zeros, kfac("check state.pkl").err


def optimiser(steps, live, idle):
    state = {name: soap(steps)["state"][0] for name in (*live, *idle)}
    for name in idle:
        state[name] |= {
            "GG": [np.zeros((n, n), np.float32) for n in (12, 9)],
            "Q": [np.eye(n, dtype=np.float32) for n in (12, 9)],
            "exp_avg": np.zeros((12, 9)),
            "exp_avg_sq": np.zeros((12, 9), np.float32),
        }
    return {"state": state, "param_groups": [{"params": list(state), "precondition_frequency": 5}]}


def k_fac(live, idle):
    factors = {name: {"A": gram(4, 40), "G": gram(3, 30)} for name in live}
    return factors | {name: {"A": gram(4, 40), "G": np.zeros((3, 3))} for name in idle}


def test_a_real_soap_behind_a_zero_head(kfac):
    result = kfac(f"check {DATA}/cases/zero_head/soap_step2.pt --strict")
    assert result.code == 0
    assert "16 zero factors passed" in result.err


@pytest.mark.parametrize(("steps", "zeros"), [(2, set()), (5, set()), (6, {"fc.weight"})])
def test_only_the_first_steps_excuse(kfac, steps, zeros):
    found, notes = outcome(kfac, optimiser(steps, ["head.weight"], ["fc.weight"]))
    assert (found, "2 zero factors passed" in notes) == (zeros, not zeros)


@pytest.mark.parametrize(
    ("live", "zeros"), [("experts.0.w1", set()), ("experts.0.w2", {"experts.1.w1"})]
)
def test_an_idle_expert_needs_a_sibling_that_has_had_tokens(kfac, live, zeros):
    found, notes = outcome(kfac, optimiser(40, [live], ["experts.1.w1"]))
    assert (found, "no token yet" in notes) == (zeros, not zeros)


def test_an_expert_with_inputs_and_no_gradient_fails(kfac):
    factors = k_fac(["experts.0"], ["experts.1"])
    assert outcome(kfac, factors)[0] == {"experts.1"}
    factors["experts.1"]["A"] = np.zeros((4, 4))
    assert outcome(kfac, factors)[0] == set()


@pytest.mark.parametrize(
    ("head", "live", "zeros"),
    [
        (np.zeros((3, 4)), ["head"], set()),
        (noise(3, 4), ["head"], {"fc"}),
        (np.zeros((3, 4)), [], {"fc", "head"}),
    ],
)
def test_a_zero_weight_that_gets_a_gradient_excuses_g(kfac, head, live, zeros):
    model = {"fc.weight": noise(3, 4), "fc.bias": np.zeros(3), "head.weight": head}
    idle = [name for name in ("fc", "head") if name not in live]
    found, notes = outcome(kfac, {"model": model, **k_fac(live, idle)})
    assert (found, "head.weight is all zeros" in notes) == (zeros, not zeros)


def test_a_fresh_lora_excuses_its_own_a_alone(kfac):
    factors = k_fac(["q.lora_B.default"], ["q.lora_A.default", "k.lora_A.default"])
    assert outcome(kfac, factors)[0] == {"k.lora_A.default"}
    trained = {"model": {"q.lora_B.default.weight": noise(3, 4)}, **factors}
    assert outcome(kfac, trained)[0] == {"q.lora_A.default", "k.lora_A.default"}
