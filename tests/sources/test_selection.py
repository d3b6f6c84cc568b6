"""Every command chooses names in the same way, and a glob that chooses nothing is an error."""

import os
from pathlib import Path

import numpy as np
import pytest

import kfac_cli as k
from tests.support import ROOT, gram, save_h5, save_run, training


@pytest.mark.parametrize(
    "command",
    [
        "check f.h5",
        "condition f.h5",
        "condition f.h5 --layers",
        "spectrum f.h5 -o out.h5",
        "inspect f.h5",
        "compare f.h5 f.h5",
        "regularize f.h5 --damping 1 -o out.h5",
        "matrix ema f.h5 f.h5 --decay 0.5 -o out.h5",
        "history f.h5",
    ],
)
def test_a_mistyped_glob_beside_a_right_one(kfac, command):
    save_h5("f.h5", {f"{layer}/{side}": gram(3) for layer in ("attn", "mlp") for side in "AG"})
    assert kfac(f"{command} --select attn* --select mpl*").refused("--select mpl*")
    assert not os.path.exists("out.h5")
    assert kfac(f"{command} --select attn* --select mlp* --exclude mlp* --exclude x").code == 0


@pytest.mark.parametrize("command", ["factors", "fisher"])
def test_a_mistyped_glob_among_a_recording_s_modules(kfac, command):
    step = ROOT / "sample_data/walkthrough/step.h5"
    assert kfac(command, step, "--select", "fc*", "--select", "cnov*").refused("--select cnov*")


def test_a_mistyped_glob_in_python_and_in_the_config(kfac):
    factors = {"attn": {"A": gram(3)}, "mlp": {"A": np.full((3, 3), np.nan)}}
    Path("c.toml").write_text("[tool.kfac]\nselect = ['attn*', 'mpl*']")
    with pytest.raises(k.NothingFoundError, match="mpl"):
        k.check(factors, config="c.toml")
    with pytest.raises(k.NothingFoundError, match="mpl"):
        k.load(factors, select=["attn*", "mpl*"])


def test_a_source_that_did_not_open_is_named_with_the_glob(kfac):
    save_h5("f.h5", {"attn/A": gram(3)})
    assert kfac("check f.h5 lost.h5 --select attn* --select mlp*").refused("lost.h5", "mlp*")


def test_a_layer_and_a_member_of_a_stack_can_be_selected(kfac):
    save_h5("f.h5", {"fc/A": gram(3), "fc/G": gram(2), "stack": [gram(2), gram(2)]})
    assert [*kfac("check f.h5 --select fc --select stack/1 --json").named] == [
        "fc/A",
        "fc/G",
        "stack/1",
    ]


@pytest.mark.parametrize(
    ("globs", "layers"),
    [
        ({"exclude": "*.weight"}, {"fc0.weight", "fc1.weight", "fc2.weight"}),
        ({"exclude": "*inv_factor*"}, {"fc0.weight", "fc1.weight", "fc2.weight"}),
        ({"exclude": "fc1*"}, {"fc0.weight", "fc2.weight"}),
        ({"select": "*c1*"}, {"fc1.weight"}),
        ({"select": ["fc0*", "*fc2.weight"]}, {"fc0.weight", "fc2.weight"}),
        ({"select": ["fc0.weight", "*state/2/*"]}, {"fc0.weight", "fc2.weight"}),
    ],
)
def test_check_and_history_choose_the_same_layers(globs, layers):
    run = list(training().values())
    checked = k.check(run[-1], **globs).rows
    assert {row["layer"] for row in checked} == layers
    assert {row["layer"] for row in k.history(*run, layers=True, **globs).rows} == layers


def test_history_leaves_out_weights_and_still_judges_their_factors():
    result = k.history(*training("frozen").values(), exclude="*.weight", layers=True)
    assert [(f.rule, f.layer) for f in result.findings] == [("frozen", "fc1.weight")]
    assert {row["weight_norm"] for row in result.rows} == {None}


@pytest.mark.parametrize("command", ["check run/step_80.pkl", "history run"])
def test_an_override_is_applied_or_else_named(kfac, command):
    save_run("run", training("non-finite"))

    def with_override(glob):
        override = f"[[tool.kfac.overrides]]\nselect = '{glob}'\n"
        Path("c.toml").write_text(override + "ignore = ['non-finite', 'wrong-inverse']")
        return kfac(f"{command} --config c.toml --json")

    for glob in ("fc1*", "*c1*"):
        applied = with_override(glob)
        assert "override" not in applied.err
        assert "non-finite" not in {rule for rule, _ in applied.findings}
    mistyped = with_override("cf1*")
    assert "no array matches the override for cf1*" in mistyped.err
    assert "non-finite" in {rule for rule, _ in mistyped.findings}
