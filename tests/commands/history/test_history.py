import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import kfac_cli as k
from kfac_cli.model.arrays import InMemory
from kfac_cli.model.views import Triangle
from kfac_cli.numerics.fingerprint import change, fingerprint
from tests.support import DATA, ROOT, gram, save_run, training


def story(result):
    return (
        [(f.step, f.rule, f.layer) for f in result.findings][:1],
        result.first_bad,
        result.last_good,
    )


@pytest.mark.parametrize(
    ("run", "step", "rule", "layer"),
    [
        ("distributed-shampoo_blow_up", 500, "blow-up", "fc2.weight"),
        ("kfac-pytorch_lost_state", 500, "restarted", None),
        ("soap_stale", 600, "stale", "fc2.weight"),
    ],
)
def test_real_runs(kfac, run, step, rule, layer):
    result = k.history(folder := DATA / "runs" / run)
    assert story(result) == ([(step, rule, layer)], step, 400)
    shown = kfac("history --json", folder)
    assert (shown.code, shown.json) == (1, result.to_dict())
    assert (shown.json["first_bad"], shown.json["last_good"]) == (step, 400)
    assert kfac("history --last-good", folder)[:2] == (0, f"{result.rows[3]['source']}\n")
    assert kfac("history --format junit", folder).out.count("<failure") >= 1
    assert k.history(sorted(folder.glob("*[1-4]00*"))).passed


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("non-finite", 50),
        ("blow-up", 50),
        ("restarted", 50),
        ("frozen", 60),
        ("no-gradient", 60),
        ("stale", 60),
    ],
)
def test_each_fault_is_placed_and_named(fault, step, seed):
    run = training(fault, start=45 + (fault == "stale"), seed=seed).values()
    layer = None if fault == "restarted" else "fc1.weight"
    assert story(k.history(*run)) == ([(step, fault, layer)], step, 40)
    assert k.history(*run, ignore=fault).passed
    assert k.history(*run, exclude="fc1*").passed == (fault not in ("restarted", "blow-up"))


@pytest.mark.parametrize(
    "options",
    [{}, {"every": 1}, {"every": 2}, {"every": 40}, {"fault": "born frozen"}, {"identity": True}],
    ids=str,
)
def test_healthy_runs_are_quiet(options):
    assert story(k.history(*training(**options).values())) == ([], None, 80)


def test_a_spike_that_recovers_is_a_warning():
    run = training("spike", stop=150).values()
    assert [(f.rule, f.severity) for f in k.history(*run).findings] == [("blow-up", "warning")]
    assert (k.history(*run).last_good, k.history(*run, strict=True).passed) == (150, False)


def test_with_no_model_the_layer_is_less_sure():
    run = [x | {"model": None} for x in training("blow-up").values()]
    assert "less sure" in k.history(*run).findings[0].message


def test_with_no_period_stale_is_a_warning():
    run = training("stale")
    for checkpoint in run.values():
        del checkpoint["optimizer"]["param_groups"][0]["precondition_frequency"]
    assert [(f.rule, f.severity) for f in k.history(*run.values()).findings] == [
        ("stale", "warning")
    ]


def test_a_refresh_that_was_made_vouches_for_its_checkpoint():
    result = k.history(*training("stale", start=43, every=5).values())
    assert story(result) == ([(45, "stale", "fc1.weight")], 45, 40)


def test_layers_may_come_and_go():
    run = training()
    for step in (10, 20, 60):
        del run[step]["optimizer"]["state"][2], run[step]["model"]["fc2.weight"]
    assert story(k.history(*run.values())) == ([], None, 80)


def test_rows_by_layer():
    run = training(stop=20)
    old, new = (
        x["optimizer"]["state"][2]["block_0"]["shampoo"]["factor_matrices"] for x in run.values()
    )
    first, *_, last = k.history(*run.values(), layers=True).rows
    moved = max(
        np.linalg.norm(x / np.linalg.norm(x) - y / np.linalg.norm(y))
        for x, y in zip(old, new, strict=True)
    )
    expected = [
        new[0].trace() * new[1].trace(),
        np.linalg.norm(run[20]["model"]["fc2.weight"]),
        moved,
    ]
    assert [last[key] for key in ("trace", "weight_norm", "change")] == pytest.approx(
        expected, rel=1e-5
    )
    assert (first["change"], last["layer"], last["step"]) == (None, "fc2.weight", 20)


@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
@pytest.mark.parametrize("packed", [False, True])
def test_a_sketch_estimates_the_change(packed, scale):
    pair = [np.float32(scale * (gram(600, 50, seed) + 1)) for seed in range(2)]
    arrays = (
        Triangle(InMemory(m[np.triu_indices(600)]), 600) if packed else InMemory(m) for m in pair
    )
    new, old = (fingerprint(array, sketched=True, factor=True) for array in arrays)
    x, y = (m.astype(float) for m in pair)
    assert (new.frobenius, new.trace) == pytest.approx((np.linalg.norm(x), x.trace()), rel=1e-5)
    assert change(new, old) == pytest.approx(
        np.linalg.norm(x / new.frobenius - y / old.frobenius), rel=0.08
    )


@pytest.mark.parametrize(
    ("name", "recorded", "step"),
    [
        ("epoch=3-step=7.pkl", 9, 7),
        ("v2_ckpt-7.h5", 9, 7),
        ("run2_7.pkl", 9, 9),
        ("run2_7.pth.tar", None, 7),
    ],
)
def test_the_step_of_a_checkpoint(kfac, name, recorded, step):
    save_run("run", {0: training(stop=10)[10] | {"step": recorded}}, name)
    result = kfac("history run --json")
    assert (result.row["step"], result.code) == (step, 0)
    assert "one checkpoint" in result.err


def test_an_awkward_folder(kfac):
    save_run("run/checkpoints", training())
    os.chdir("run/checkpoints")
    shutil.copy("step_70.pkl", "last.pkl")
    Path("train.log").write_text("loss 1")
    Path("tensorboard").mkdir()
    np.save("losses.npy", np.ones(3))
    assert kfac("history . --json").json["last_good"] == 80
    Path("step_80.pkl").write_bytes(Path("step_80.pkl").read_bytes()[:-50])
    result = kfac("history .. --json")
    assert result.refused("step_80.pkl")
    assert (len(result.rows), result.json["last_good"]) == (7, 70)
    assert kfac("history . --last-good")[:2] == (0, "./step_70.pkl\n")
    assert kfac("history tensorboard").refused("no checkpoint")


def test_a_half_written_folder(kfac):
    shutil.copytree(DATA / "runs/soap_stale", "run", ignore=shutil.ignore_patterns("*[5-7]00"))
    os.unlink("run/checkpoint-400/model.safetensors")
    os.truncate("run/checkpoint-400/optimizer.pt", 1000)
    assert kfac("history run").refused("checkpoint-400", "truncated")
    assert kfac("history run --last-good").out == "run/checkpoint-300\n"


def test_no_good_checkpoint(kfac):
    save_run("run", training("non-finite", start=5))
    assert kfac("history run --last-good")[:2] == (1, "")


@pytest.mark.parametrize(
    ("ours", "theirs"), [((10, 20), (20, 30)), ((10, 30, 50), (20, 40)), ((10, 20, 30), (40, 50))]
)
def test_two_runs_in_one_folder(kfac, ours, theirs):
    for seed, steps in enumerate((ours, theirs)):
        run = training(seed=seed, layers=9)
        save_run("run", {step: run[step] for step in steps}, f"seed{seed}_step{{}}.pkl")
    assert kfac("history run").refused("two runs")


def test_the_table_stays_short(kfac):
    save_run("run", training("frozen", start=100, every=1, stop=200))
    lines = kfac("history run").out.splitlines()
    assert lines[0] == "First bad checkpoint: step 100. Last good: step 98 (run/step_98.pkl)"
    assert len(lines) < 25


def test_a_cluster_gives_the_local_answer(kfac, cluster):
    save_run("run", training("stale"))
    line = "history run --layers --json"
    assert kfac(line, "--scheduler", cluster.scheduler_address).json == kfac(line, "--jobs", 1).json


def test_a_blown_up_run_is_not_called_ok_once_it_stops_growing(kfac):
    rows = kfac("history --json", ROOT / "sample_data" / "run").rows
    assert [row["status"] for row in rows] == ["ok"] * 4 + ["error"] * 2


def test_a_cluster_shares_the_checkpoints_out(kfac, cluster):
    save_run("run", training(stop=160))
    assert kfac("history run --scheduler", cluster.scheduler_address).code == 0
    with cluster.get_client() as client:
        done = client.run(lambda dask_worker: dask_worker.state.executed_count).values()
    assert min(done) > 0
    assert sum(done) == 16
