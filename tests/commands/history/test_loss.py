import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import kfac_cli as k
from kfac_cli.commands.history.losses import curves_of
from kfac_cli.commands.history.setbacks import came_back
from kfac_cli.model.records import Records
from kfac_cli.sources.layouts.trainer_state import trainer_records
from kfac_cli.sources.opening import Sources
from tests.support import save_run, training

pytestmark = pytest.mark.usefixtures("kfac")  # which runs each test in a folder of its own

FALLING = [2.6, 2.5, 2.44, 2.4, 2.37, 2.35, 2.34, 2.33]
DIVERGING = [2.6, 2.5, 2.44, 2.4, 3.9, 4.0, 3.9, 3.9]
OVERFITTING = [1.0, 0.8, 0.75, 0.8, 0.95, 1.15, 1.4, 1.7]
WEIGHT = {"w": np.ones((2, 3))}


def run_with(**series):
    """A healthy toy run, saved at steps 10 to 80, with a value of each series in each."""
    run = training()
    for name, values in series.items():
        for checkpoint, value in zip(run.values(), values, strict=True):
            checkpoint[name] = value
    return run


def judged(**series):
    return k.history(*run_with(**series).values())


def verdict(result):
    findings = [(finding.rule, finding.severity) for finding in result.findings]
    return findings, result.first_bad, result.last_good


HEALTHY = ([], None, 80)
ERROR = [("diverged", "error")]


def logged(loss_at, stop, **more):
    entries = [{"step": step, "loss": loss_at(step)} for step in range(1, stop + 1)]
    return {"global_step": stop, "max_steps": 100, "log_history": entries, **more}


def sound(step):
    return 2 + 2 * math.exp(-step / 5) + 0.01 * math.sin(step**2)


def save_trainer_run(state_at, steps=range(10, 81, 10)):
    for step, checkpoint in training().items():
        if step in steps:
            folder = Path(f"run/checkpoint-{step}")
            folder.mkdir(parents=True)
            (folder / "optimizer.pkl").write_bytes(pickle.dumps(checkpoint))
            (folder / "trainer_state.json").write_text(json.dumps(state_at(step)))


def records(saved):
    with Sources() as opened:
        return opened.one(saved).records()


@pytest.mark.parametrize("name", ["loss", "train_loss", "val_loss", "best_val_loss"])
def test_a_loss_that_jumps_and_stays(name):
    result = judged(**{name: DIVERGING})
    assert verdict(result) == (ERROR, 50, 40)
    assert [row["loss"] for row in result.rows] == DIVERGING
    assert [row["status"] for row in result.rows] == ["ok"] * 4 + ["error"] * 4


def test_a_loss_that_stays_at_nan(kfac):
    save_run("run", run_with(loss=FALLING[:5] + [math.nan] * 3))
    shown = kfac("history run --json")
    assert (shown.code, shown.json["first_bad"], shown.json["last_good"]) == (1, 60, 50)
    assert kfac("history run --last-good").out == "run/step_50.pkl\n"
    assert kfac("history run --ignore diverged").code == 0


def test_the_fault_is_dated_from_the_start_of_the_rise():
    assert verdict(judged(loss=[2.6, 2.5, 2.45, 2.6, 2.8, 3.1, 3.5, 4.0])) == (ERROR, 40, 30)


def test_a_spike_that_came_back():
    losses = [*FALLING[:4], 4.0, *FALLING[5:]]
    assert verdict(judged(loss=losses)) == ([("diverged", "warning")], None, 80)


@pytest.mark.parametrize(
    "series",
    [
        {"loss": FALLING, "val_loss": OVERFITTING},
        {"val_loss": OVERFITTING},
        {"train_loss": DIVERGING, "val_loss": FALLING},
        {"loss": [2.6, 2.5, 2.44, 2.4, 3.0, 2.97, 2.95, 2.94]},
        {"loss": [0.9, 0.3, 0.7, 0.2, 0.5, 0.1, 0.3, 0.8]},
        {"loss": [1.0, 0.2, -1, -2, -3, 0.5, 0.5, 0.5]},
        {"loss": DIVERGING, "discriminator": [WEIGHT] * 8},
        {"best_val_loss": [math.inf, 1e9, 2.5, 2.5, 2.4, 2.4, 2.4, 2.4]},
        {"best_val_loss": [np.float32(math.inf)] * 2 + [np.float32(2.5)] * 6},
        {"g_loss": DIVERGING, "loss_weight": DIVERGING},
    ],
    ids=[
        "overfitting",
        "overfitting alone",
        "harder batches",
        "new data",
        "single batches",
        "negative",
        "GAN",
        "best",
        "best in an array",
        "other names",
    ],
)
def test_no_divergence(series):
    assert verdict(judged(**series)) == HEALTHY


def test_what_cannot_be_told_is_said(kfac):
    save_run("overfit", run_with(val_loss=OVERFITTING))
    assert "Overfitting does that too" in " ".join(kfac("history overfit").err.split())
    save_run("none", run_with())
    assert "no loss is saved" in kfac("history none").err


def test_kinds_are_not_mixed():
    run = run_with(val_loss=FALLING)
    run[70]["train_loss"] = 0.1
    run[80]["train_loss"] = 0.09
    del run[80]["val_loss"]
    result = k.history(*run.values())
    assert verdict(result) == HEALTHY
    assert [row["loss"] for row in result.rows] == [*FALLING[:7], None]


@pytest.mark.parametrize(("rate", "rules"), [(0.1, []), (1.0, ["diverged"])])
def test_a_warm_restart_goes_back_to_an_earlier_rate(rate, rules):
    run = run_with(loss=[2.0, 1.3, 0.9, 0.7, 0.6, 0.55, 1.6, 1.5])
    rates = [0.1, 0.08, 0.05, 0.03, 0.01, 0.001, rate, rate]
    for checkpoint, value in zip(run.values(), rates, strict=True):
        checkpoint["optimizer"]["param_groups"][0]["lr"] = value
    findings = k.history(*run.values()).findings
    assert [finding.rule for finding in findings if finding.rule == "diverged"] == rules


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ({}, None),
        ({"loss": FALLING}, True),
        ({"loss": DIVERGING}, False),
        ({"val_loss": [2.6, 2.5, 2.44, 2.4, 2.6, 2.7, 2.7, 2.7]}, False),
        ({"best_loss": [2.6, 2.5, 2.44, 2.4, 2.4, 2.4, 2.4, 2.4]}, None),
    ],
)
def test_came_back(monkeypatch, series, expected):
    from kfac_cli.commands.history import command

    runs = []
    judge = command.judge
    monkeypatch.setattr(command, "judge", lambda run: runs.append(run) or judge(run))
    judged(**series)
    assert came_back(runs[0], 4) is expected


@pytest.mark.parametrize(("start", "first_bad", "last_good"), [(65, 70, 60), (45, 60, None)])
def test_the_trainer_s_log_dates_the_fault(start, first_bad, last_good):
    save_trainer_run(lambda stop: logged(lambda x: sound(x) + 2 * (x > start), stop), [60, 70, 80])
    assert verdict(k.history("run")) == (ERROR, first_bad, last_good)


def test_a_divergence_after_the_last_checkpoint():
    def state_at(stop):
        return logged(lambda step: sound(step) + 2 * (step > 85), stop)

    save_trainer_run(state_at)
    Path("run/trainer_state.json").write_text(json.dumps(state_at(100)))
    result = k.history("run")
    assert (verdict(result), result.passed) == ((ERROR, None, 80), False)
    assert {row["status"] for row in result.rows} == {"ok"}
    Path("run/trainer_state.json").write_text(json.dumps(logged(lambda step: step, 100)))
    assert verdict(k.history("run")) == HEALTHY  # that log is another run's


@pytest.mark.parametrize("norm", [{"grad_norm": math.nan}, {}])
def test_the_trainer_logs_nan_as_zero(norm):
    def state_at(stop):
        state = logged(sound, stop)
        for entry in state["log_history"][55:]:
            entry.update(loss=0.0, **norm)
        return state

    save_trainer_run(state_at)
    result = k.history("run")
    assert verdict(result) == (ERROR, 60, 50)
    assert f"to {'NaN' if norm else 0} at step 56" in result.findings[0].message


def test_checkpoints_that_a_rollback_left_behind():
    def state_at(stop):
        first_attempt = stop > 60
        return logged(lambda step: sound(step) + 0.001 * (first_attempt and step > 50), stop)

    save_trainer_run(state_at)
    assert "step 70 does not continue that of step 60" in " ".join(str(k.history("run")).split())


def test_a_skipped_step_and_an_evaluation_that_is_nan_are_no_divergence():
    def state_at(stop):
        state = logged(sound, stop)
        state["log_history"][-1]["grad_norm"] = math.nan
        state["log_history"].append({"step": stop, "eval_loss": math.nan})
        return state

    save_trainer_run(state_at)
    assert verdict(k.history("run")) == HEALTHY


@pytest.mark.parametrize(("shift", "code"), [(0, 0), (0.001, 2)])
def test_two_lengths_are_two_runs_unless_the_log_goes_on(kfac, shift, code):
    def state_at(stop):
        if stop <= 40:
            return logged(sound, stop)
        return logged(lambda step: sound(step) + shift, stop, max_steps=200)

    save_trainer_run(state_at)
    shown = kfac("history run")
    assert (shown.code, "max_steps" in shown.err) == (code, code == 2)


def test_each_entry_of_the_log_is_kept_once():
    saved = [(10, trainer_records(logged(sound, 10)))]
    for stop in (20, 30):
        step, earlier = saved[-1]
        saved.append((stop, trainer_records(logged(sound, stop)).following(earlier, step)))
    assert [len(part.log["loss"]) for _, part in saved] == [10, 10, 10]
    assert curves_of(saved).training.values == [sound(step) for step in range(1, 31)]


@pytest.mark.parametrize(
    "history", [None, 3, [3, {"step": "x", "loss": 1}, {"step": 1, "loss": []}]]
)
def test_a_log_of_another_form_is_passed_over(history):
    assert trainer_records({"log_history": history, "max_steps": -1}) == Records()


def test_nanochat_s_loss_lies_beside_the_checkpoint():
    run = training()
    save_run("run", run, "model_{:06d}.pkl")
    for step, loss in zip(run, DIVERGING, strict=True):
        meta = {"step": step, "val_bpb": loss / 2, "loop_state": {"smooth_train_loss": loss}}
        Path(f"run/meta_{step:06d}.json").write_text(json.dumps(meta))
    result = k.history("run")
    assert (verdict(result), result.rows[0]["loss"]) == ((ERROR, 50, 40), 1.3)


@pytest.mark.parametrize(
    ("name", "losses"),
    [
        ("epoch06-loss9.31.pkl", {"loss": 9.31}),
        ("epoch=3-val_loss=-0.25.pkl", {"val_loss": -0.25}),
        ("step=3-train_loss=inf.pkl", {"train_loss": math.inf}),
        ("best-loss-0.5.pkl", {"best_loss": 0.5}),
        ("best_loss_100.pkl", {}),
        ("loss_info.pkl", {}),
    ],
)
def test_a_loss_in_the_name(name, losses):
    Path(name).write_bytes(pickle.dumps(WEIGHT))
    assert records(name).losses == losses


@pytest.mark.parametrize(("monitor", "loss"), [("val/loss", 0.5), ("val_acc", None), (None, None)])
def test_lightning_s_score_counts_if_it_is_a_loss(monitor, loss):
    callback = {"monitor": monitor, "current_score": np.array(0.5)}
    assert records({"state_dict": WEIGHT, "callbacks": {"Checkpoint": callback}}).loss == loss


def test_olmo_s_last_losses():
    callback = {"loss_history": [2.0, 9.0, 2.2], "spike_history": [False, True, False]}
    assert records({"model": WEIGHT, "callbacks": {"stability": callback}}).loss == 2.2


@pytest.mark.parametrize(
    "saved",
    [
        {"scaler": {"scale": 512.0, "_growth_tracker": 3}},
        {"MixedPrecision": {"scale": 512.0, "_growth_tracker": 3}},
        {"optimizer": {"grad_scaler": {"scale": np.array([512.0]), "growth_tracker": 3}}},
        {"optimizer_state_dict": {"loss_scaler": {"cur_scale": 512}}},
    ],
)
def test_the_loss_scale(saved):
    assert records({"model": {"scale": np.ones(1)}, **saved}).loss_scale == 512


def test_settings_have_no_paths_times_or_counters():
    config = {"batch_size": 12, "data": {"mix": "web"}, "compile": True, "out_dir": "out"}
    config |= {"corpus": "/data/web", "init_from": "resume", "consumed_train_samples": 5}
    found = records({"model": WEIGHT, "config": config, "skipped_steps": 2})
    assert found.settings == {"batch_size": 12, "data.mix": "web", "compile": True}
    assert found.skipped_steps == 2


SAVED_AS = {
    "a list": lambda losses: {"train_losses": losses},
    "an array": lambda losses: {"loss_history": np.float32(losses)},
    "a list in a history": lambda losses: {"history": {"loss": losses, "accuracy": losses}},
    "a list of entries": lambda losses: {"logs": [{"loss": loss} for loss in losses]},
    "a key with a slash": lambda losses: {"metrics": {"train/loss": losses[-1]}},
    "by split": lambda losses: {"losses": {"train": losses[-1], "step": len(losses) ** 3}},
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        (FALLING, HEALTHY),
        (DIVERGING, (ERROR, 50, 40)),
        (FALLING[:4] + [math.nan] * 4, (ERROR, 50, 40)),
    ],
)
def test_the_ways_in_which_loops_keep_their_loss(form, losses, expected):
    run = training()
    for count, checkpoint in enumerate(run.values(), 1):
        checkpoint.update(SAVED_AS[form](losses[:count]))
    save_run("run", run)
    result = k.history("run")
    findings, first_bad, last_good = verdict(result)
    assert (findings[:1], first_bad, last_good) == expected
    assert [row["loss"] for row in result.rows[:4]] == pytest.approx(losses[:4])


def test_a_running_sum_may_rise_but_not_be_nan():
    assert verdict(judged(running_loss=DIVERGING)) == HEALTHY
    assert verdict(judged(running_loss=FALLING[:4] + [math.nan] * 4)) == (ERROR, 50, 40)
    assert verdict(judged(total_loss=FALLING, val_loss=DIVERGING)) == (ERROR, 50, 40)


@pytest.mark.parametrize("length", [0, 100])
def test_a_checkpoint_whose_record_was_cut_short_is_not_whole(length):
    save_trainer_run(lambda stop: logged(sound, stop))
    record = Path("run/checkpoint-80/trainer_state.json")
    record.write_text(record.read_text()[:length])
    result = k.history("run")
    assert (result.passed, result.last_good) == (False, 70)
    assert "a readable trainer_state.json" in result.errors[0]


def test_a_checkpoint_without_the_index_of_its_shards_is_not_whole():
    save_trainer_run(lambda stop: logged(sound, stop))
    shard = "model-00001-of-00001.safetensors"
    for step in range(10, 81, 10):
        folder = Path(f"run/checkpoint-{step}")
        save_file({"head.weight": np.full((2, 3), 100.0 + step)}, folder / shard)
        if step < 80:
            index = json.dumps({"weight_map": {"head.weight": shard}})
            (folder / "model.safetensors.index.json").write_text(index)
    result = k.history("run")
    assert result.last_good == 70
    assert "lacks model.safetensors.index.json" in result.errors[0]
