"""An optimiser's setting that is NaN or Inf fails, though it is a plain number and no array."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest

import kfac_cli
from tests.optimisers import adamw, soap
from tests.support import gram, save_run, training


def findings(checkpoint):
    """Those on `checkpoint`, which must be the same in memory and in a file."""
    Path("c.pkl").write_bytes(pickle.dumps(checkpoint))
    in_memory, in_file = (
        [(finding.rule, finding.name) for finding in kfac_cli.check(source).findings]
        for source in (checkpoint, "c.pkl")
    )
    assert in_memory == in_file
    return in_file


@pytest.mark.parametrize("optimiser", [adamw, soap])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", math.nan),
        ("lr", np.float32("nan")),
        ("lr", np.array(math.nan)),
        ("eps", math.nan),
        ("betas", (0.9, math.nan)),
        ("max_grad_norm", math.nan),
        ("lr", math.inf),
        ("lr", np.array(math.inf)),
        ("weight_decay", -math.inf),
        ("eps", math.inf),
    ],
)
def test_a_group_s_setting(kfac, optimiser, key, value):
    checkpoint = optimiser()
    checkpoint["optimizer"]["param_groups"][0][key] = value
    name = f"optimizer/param_groups/0/{key}"
    assert findings(checkpoint) == [("non-finite", name)]
    result = kfac("check c.pkl")
    assert result.code == 1
    assert "the optimiser's settings" in result.out
    assert "index []" not in result.out
    assert kfac("check c.pkl --exclude", name).code == 0


def test_an_infinite_beta(kfac):
    checkpoint = adamw()
    checkpoint["optimizer"]["param_groups"][0]["betas"] = (math.inf, 0.999)
    assert findings(checkpoint) == [("non-finite", "optimizer/param_groups/0/betas/0")]


def test_a_setting_in_a_state_names_its_parameter():
    checkpoint = soap()
    checkpoint["optimizer"]["state"][1]["shampoo_beta"] = math.nan
    (finding,) = kfac_cli.check(checkpoint).findings
    assert (finding.rule, finding.layer) == ("non-finite", "fc2.weight")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_library_s_damping(kfac, value):
    dump = {"steps": 9, "damping": value, "layers": {"fc": {"A": gram(4), "G": gram(3)}}}
    assert findings(dump) == [("non-finite", "damping")]


@pytest.mark.parametrize("key", ["max_grad_norm", "max_lr", "growth_rate", "max_precond_dim"])
@pytest.mark.parametrize("value", [math.inf, np.array(math.inf)])
def test_a_score_and_a_limit_of_infinity_pass(kfac, key, value):
    checkpoint = adamw() | {"accuracy": math.nan}
    checkpoint["optimizer"]["param_groups"][0][key] = value
    assert findings(checkpoint) == []


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_history_goes_back_to_before_it(kfac, value):
    run = training()
    run[80]["optimizer"]["param_groups"][0]["lr"] = value
    save_run("run", run)
    report = kfac("history run --json").json
    assert (report["first_bad"], report["last_good"]) == (80, 70)
    (finding,) = report["findings"]
    assert finding["rule"] == "non-finite"
    assert "param_groups/0/lr" in finding["message"]
    assert "the optimiser's settings" in finding["message"]
