"""Which files make up a run's checkpoints, and at which steps."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import kfac_cli as k
from kfac_cli.commands.history.finding.contents import Inspector
from kfac_cli.commands.history.finding.plan import plan_reading
from kfac_cli.model.arrays import LazyArray
from kfac_cli.options.config_file import load_config
from kfac_cli.sources.opening import Sources
from tests.support import save_orbax, save_run, training

STEPS = [10, 20, 30, 40]

pytestmark = pytest.mark.usefixtures("kfac")


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".json"):
        Path(path).write_text(json.dumps(content))
    else:
        Path(path).write_bytes(pickle.dumps(content))


def unrecorded(**options):
    """A toy run whose checkpoints record no step of their own."""
    run = training(**{"stop": 40} | options)
    return {step: {"model": x["model"], "optimizer": x["optimizer"]} for step, x in run.items()}


def save_in_parts(folder="run", **options):
    for step, saved in unrecorded(**options).items():
        put(f"{folder}/model_{step}.pt", saved["model"])
        put(f"{folder}/optim_{step}.pt", saved["optimizer"])


def save_on_two_ranks(run, is_replicated=False):
    """As nanochat does. Rank 1 has the state of the last layer."""
    for step, saved in run.items():
        put(f"run/model_{step:06}.pt", saved["model"])
        put(f"run/meta_{step:06}.json", {"step": step})
        optimiser = saved["optimizer"]
        for rank, owned in enumerate([(0, 1), (2,)]):
            state = (
                optimiser["state"] if is_replicated else {i: optimiser["state"][i] for i in owned}
            )
            put(f"run/optim_{step:06}_rank{rank}.pt", optimiser | {"state": state})


def steps_of(*sources):
    result = k.history(*sources)
    assert not result.errors
    return [row["step"] for row in result.rows]


def planned(*sources):
    plan = plan_reading(sources, Inspector(False, load_config(None)))
    return [save.candidate for save, _ in plan.placed]


@pytest.mark.parametrize(
    "name",
    [
        "version_0/checkpoints/epoch={epoch}-step={step}.ckpt",
        "checkpoints/iter_{step:07}/mp_rank_00/model_optim_rng.pt",
        "a/b/c/d/e/step{step}/state.pt",
        "42/ckpt_{step}.pt",
        "exp3/kfac_{step}.pt",
        "{step}/state.pt",
        "epoch{epoch:02}-loss{loss:.2f}.pt",
        "epoch={epoch}-val_loss={loss:.2f}.ckpt",
        "weights.{epoch:02}-{loss:.2f}.pt",
        "resnet50_{step}.pt",
        "model{step}.pt",
        "seed7_lr3e-4_{step}_rank0.pt",
        "policy_{step}_steps.pt",
        "max_steps500_ckpt_{step}.pt",
        "ep{epoch}-ba{step}-rank0.pt",
        "epoch{epoch}_step5.pt",
        "checkpoint{epoch}.pt",
        "model_{epoch}.pt",
        "model_2024010{epoch}_120000.pt",
        "checkpoint_{step}",
    ],
)
def test_the_steps_under_any_name(name):
    for epoch, (step, saved) in enumerate(unrecorded().items(), 1):
        put("run/" + name.format(step=step, epoch=epoch, loss=9.31 / epoch), saved)
    assert steps_of("run") == STEPS


@pytest.mark.parametrize(
    "record",
    [
        lambda step: {"global_step": step, "step": 1},
        lambda step: {"global_steps": step},
        lambda step: {"train_state": {"step": step}},
        lambda step: {"train_state.step": step},
        lambda step: {"iteration": step},
        lambda step: {"common_state": {"iteration": step}},
        lambda step: {"iter_num": step},
    ],
)
def test_the_run_s_record_comes_before_a_bare_number_and_the_counter(record):
    for step, saved in unrecorded().items():
        put(f"run/model_{step + 1}.pt", saved | record(step + 2))
    assert steps_of("run") == [12, 22, 32, 42]


def test_a_bare_number_comes_before_the_counter():
    save_run("run", {step + 1: saved for step, saved in unrecorded().items()}, "model_{}.pt")
    assert steps_of("run") == [11, 21, 31, 41]


@pytest.mark.parametrize(
    ("file", "key"), [("trainer_state.json", "global_step"), ("metadata.json", "step")]
)
def test_a_record_in_json(file, key):
    for epoch, (step, saved) in enumerate(unrecorded().items()):
        put(f"run/epoch_{epoch}/state.pt", saved)
        put(f"run/epoch_{epoch}/{file}", {key: step + 2})
    assert steps_of("run") == [12, 22, 32, 42]


def save_as_accelerate(name, run):
    for count, saved in enumerate(run.values()):
        folder = f"run/checkpoints/{name}_{count}"
        put(f"{folder}/pytorch_model.bin", saved["model"])
        put(f"{folder}/optimizer.bin", saved["optimizer"])
        put(f"{folder}/random_states_0.pkl", {"step": 3})


@pytest.mark.parametrize("name", ["checkpoint", "epoch"])
def test_accelerate_s_counts_give_only_the_order(name):
    save_as_accelerate(name, unrecorded())
    assert steps_of("run") == STEPS


@pytest.mark.parametrize("start", [21, 31])
def test_a_counter_that_falls_in_that_order_is_a_restart(start):
    save_as_accelerate("checkpoint", unrecorded(fault="restarted", start=start))
    result = k.history("run")
    lost = start // 10
    assert [Path(row["source"]).name for row in result.rows] == [
        f"checkpoint_{i}" for i in range(4)
    ]
    assert (result.findings[0].rule, result.findings[0].source[-1]) == ("restarted", str(lost))
    assert result.last_good_source == f"run/checkpoints/checkpoint_{lost - 1}"


@pytest.mark.parametrize("line", ["run", "run/*", "run/*.pt", "run/optim* run/model*"])
def test_a_nan_in_the_model_beside_its_optimiser(kfac, line):
    save_in_parts()
    model = unrecorded()[40]["model"]
    model["fc1.weight"][0, 0] = np.nan
    put("run/model_40.pt", model)
    result = kfac(f"history --json {line}")
    assert (result.code, result.json["last_good_source"]) == (1, "run/model_30.pt")
    assert result.json["findings"][0]["layer"] == "fc1.weight"
    assert result.rows[0]["files"] == ["run/model_10.pt", "run/optim_10.pt"]


@pytest.mark.parametrize(
    ("model", "optimiser"),
    [
        ("weights_{}.pt", "opt_{}.pt"),
        ("step{}-model.pt", "step{}-optim.pt"),
        ("gpt2_{}.pt", "optimizer_{}.pt"),
        ("models/{}.pt", "optimizers/{}.pt"),
        ("step_{}/model.pt", "step_{}/optimizer.pt"),
    ],
)
@pytest.mark.parametrize("source", ["run", "run/**/*.pt"])
def test_an_optimiser_s_file_finds_its_weights(model, optimiser, source):
    run = unrecorded()
    for step, saved in run.items():
        put("run/" + model.format(step), saved["model"])
        put("run/" + optimiser.format(step), saved["optimizer"])
    rows = k.history(source, layers=True).rows
    norms = [np.linalg.norm(x) for saved in run.values() for x in saved["model"].values()]
    assert [row["weight_norm"] for row in rows] == pytest.approx(norms, rel=1e-5)
    assert len({row["name"] for row in rows}) == 3


@pytest.mark.parametrize("is_replicated", [False, True])
def test_ranks_hold_parts_or_replicas(is_replicated):
    run = unrecorded()
    save_on_two_ranks(run, is_replicated)
    result = k.history("run")
    assert (result.findings, result.last_good_source) == ([], "run/model_000040.pt")
    assert len(result.rows[0]["files"]) == 4

    optimiser = run[40]["optimizer"]
    optimiser["state"][2]["block_0"]["shampoo"]["factor_matrices"][0][0, 0] = np.nan
    state = optimiser["state"] if is_replicated else {2: optimiser["state"][2]}
    put("run/optim_000040_rank1.pt", optimiser | {"state": state})
    result = k.history("run")
    assert (result.findings[0].rule, result.first_bad, result.last_good) == ("non-finite", 40, 30)


def test_each_rank_s_optimiser_finds_its_own_replica_of_the_model():
    for step, saved in unrecorded().items():
        for rank in range(2):
            put(f"run/model_{step}_rank{rank}.pt", saved["model"])
            put(f"run/optim_{step}_rank{rank}.pt", saved["optimizer"])
    rows = k.history("run", layers=True).rows
    assert len(rows) == len(STEPS) * 2 * 3
    assert all(row["trace"] and row["weight_norm"] for row in rows)


def test_one_rank_does_not_lack_another_s_parameters():
    save_on_two_ranks(unrecorded())
    with Sources() as opened:
        parameters = planned("run")[0].open(opened).parameters
    assert [x.model_name for x in parameters] == ["fc0.weight", "fc1.weight", "fc2.weight"]


@pytest.mark.parametrize(
    ("lost", "lacks"),
    [
        (["optim_000020_rank1.pt"], ("optim_rank1.pt",)),
        (["model_000020.pt"], ("model.pt",)),
        (["meta_000020.json"], ("meta.json",)),
        (["optim_000020_rank0.pt", "optim_000020_rank1.pt"], ("optim_rank0.pt", "optim_rank1.pt")),
    ],
)
def test_a_checkpoint_in_the_middle_that_lacks_a_file(kfac, lost, lacks):
    save_on_two_ranks(unrecorded())
    for name in lost:
        os.unlink(f"run/{name}")
    assert [candidate.lacks for candidate in planned("run")] == [(), lacks, (), ()]
    assert kfac("history run").refused("_000020", f"lacks {lacks[0]}")


def test_a_last_checkpoint_without_one_rank_is_half_written(kfac):
    save_on_two_ranks(unrecorded())
    os.unlink("run/optim_000040_rank1.pt")
    assert kfac("history run").refused("model_000040.pt lacks optim_rank1.pt", "half written")


@pytest.mark.parametrize("name", ["step_40.pkl", "final.pkl"])
def test_a_last_save_of_the_model_alone(kfac, name):
    run = training(stop=40)
    put(f"run/{name}", {"step": 40, "model": run.pop(40)["model"]})
    save_run("run", run)
    assert planned("run")[-1].lacks == ("the optimiser's state",)
    result = kfac("history run --json")
    assert (result.code, result.json["last_good"]) == (0, 30)
    assert "saved alone" in result.err


def test_old_optimisers_may_be_deleted(kfac):
    save_in_parts()
    os.unlink("run/optim_10.pt")
    os.unlink("run/optim_20.pt")
    result = kfac("history run --json")
    assert (result.code, result.json["last_good"]) == (0, 40)


def test_step_0_lacks_nothing():
    save_in_parts()
    put("run/model_0.pt", unrecorded()[10]["model"])
    assert [(x.step, x.lacks) for x in planned("run")] == [(step, ()) for step in (0, *STEPS)]
    assert steps_of("run") == [0, *STEPS]


def test_what_else_lies_in_a_run(kfac):
    save_in_parts()
    os.symlink("model_40.pt", "run/latest.pt")
    os.symlink("model_5.pt", "run/best.pt")
    os.symlink(".", "run/loop")
    shutil.copy("run/model_30.pt", "run/best_model_30.pt")
    shutil.copy("run/model_40.pt", "run/model_final.pt")
    shutil.copy("run/model_40.pt", "run/model_50.pt.tmp")
    for step in STEPS:
        put(f"run/rng_{step}.pt", {"cpu": np.arange(9)})
        put(f"run/scheduler_{step}.pt", {"last_epoch": step})
    np.save("run/samples_20.npy", np.ones((2, 7)))
    np.save("run/samples_25.npy", np.ones((2, 7)))
    put("run/tokenizer/tokenizer.json", {})
    Path("run/latest").write_text("40")
    Path("run/events.out.tfevents.1700000000.host.12.0").write_bytes(b"\x18\0\0")
    result = kfac("history run --json")
    assert result.code == 0
    assert [row["source"] for row in result.rows] == [f"run/model_{step}.pt" for step in STEPS]
    assert "model_50.pt.tmp: its name says that it is still being written" in result.err


def test_the_trainer_s_last_model_lies_beside_its_checkpoints():
    for step, saved in unrecorded().items():
        for folder in f"run/checkpoint-{step}", "run":
            put(f"{folder}/pytorch_model.bin", saved["model"])
            put(f"{folder}/trainer_state.json", {"global_step": step})
            put(f"{folder}/training_args.bin", {})
        put(f"run/checkpoint-{step}/optimizer.pt", saved["optimizer"])
    os.symlink("checkpoint-40", "run/latest")
    assert steps_of("run") == STEPS
    assert k.history("run").last_good_source == "run/checkpoint-40"


def save_versions(*steps_of_each):
    for version, steps in enumerate(steps_of_each):
        run = training()
        chosen = {step: run[step] for step in steps}
        save_run(f"logs/version_{version}/checkpoints", chosen, "step={}.ckpt")


def test_a_resume_in_another_folder_is_one_run():
    save_versions((10, 20), (20, 30, 40))
    assert steps_of("logs") == steps_of("logs/version_*") == STEPS


@pytest.mark.parametrize("steps", [(20, 40), (10, 30)])
def test_sibling_runs_are_named(kfac, steps):
    save_versions((10, 30))
    other = training(seed=1)
    save_run("logs/version_1/checkpoints", {step: other[step] for step in steps}, "step={}.ckpt")
    assert kfac("history logs").refused(
        "two runs", "logs/version_0/checkpoints and in logs/version_1/checkpoints overlap"
    )


def test_the_best_checkpoint_may_be_kept_apart():
    run = training(stop=40)
    save_run("run/best", {20: run.pop(20)})
    save_run("run/recent", run)
    assert steps_of("run") == STEPS


def test_two_runs_are_not_taken_for_parts_of_one(kfac):
    for seed, name in enumerate(["warm_{}.pt", "cold_{}.pt"]):
        save_run("run", training(seed=seed, stop=30), name)
    assert kfac("history run").refused("two runs", "both are at step 10")


@pytest.mark.parametrize("folder", ["checkpoint-10", "out"])
def test_a_folder_that_is_one_checkpoint_is_no_run(kfac, folder):
    saved = unrecorded()[10]
    put(f"{folder}/model.pt", saved["model"])
    put(f"{folder}/optimizer.pt", saved["optimizer"])
    result = kfac(f"history {folder} --json")
    assert (result.row["source"], result.row["step"]) == (folder, 10)
    assert "one checkpoint" in result.err


def test_nanogpt_keeps_one_file(kfac):
    put("out/ckpt.pt", unrecorded()[10] | {"iter_num": 11})
    result = kfac("history out --json")
    assert (result.row["source"], result.row["step"]) == ("out/ckpt.pt", 11)
    assert "one checkpoint" in result.err


def test_a_folder_with_nothing_says_why(kfac):
    for name in "abcd":
        put(f"run/{name}.pt", {"note": name})
    assert kfac("history run").refused("found no checkpoint in run", "2 other files or folders")


def adam(step, weights):
    moments = {"exp_avg": weights / 1e3, "exp_avg_sq": weights**2 / 1e4, "step": step}
    group = {"params": [0], "lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
    return {"state": {0: moments}, "param_groups": [group]}


@pytest.mark.parametrize("folder", ["run/global_step{0}", "run/checkpoint-{0}/global_step{0}"])
def test_deepspeed_s_flat_buckets_are_searched(kfac, folder):
    for step, saved in unrecorded().items():
        here = Path(folder.format(step))
        put(here / "mp_rank_00_model_states.pt", {"module": saved["model"], "global_steps": step})
        flat = np.concatenate([weight.ravel() for weight in saved["model"].values()])
        for rank, part in enumerate(np.split(flat, 2)):
            state = adam(step, part)
            if (step, rank) == (40, 1):
                state["state"][0]["exp_avg"][3] = np.nan
            zero = {"base_optimizer_state": state, "single_partition_of_fp32_groups": [part]}
            name = f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            put(here / name, {"optimizer_state_dict": zero})
        (here.parent / "latest").write_text(here.name)
    result = kfac("history run --json")
    assert [row["step"] for row in result.rows] == STEPS
    assert (result.code, result.json["first_bad"], result.json["last_good"]) == (1, 40, 30)
    assert "flat ZeRO buckets" in result.err


def test_orbax_s_manager():
    pytest.importorskip("tensorstore")
    for step, saved in unrecorded().items():
        kernel = saved["model"]["fc0.weight"]
        Path(f"run/{step}").mkdir(parents=True)
        save_orbax(f"run/{step}/default", {"kernel": kernel})
        Path(f"run/{step}/_CHECKPOINT_METADATA").write_text("{}")
    os.rename("run/40", "run/40.orbax-checkpoint-tmp-0")
    assert [row["source"] for row in k.history("run").rows] == ["run/10", "run/20", "run/30"]


@pytest.mark.parametrize("has_database", [False, True])
def test_levanter_s_arrays(has_database):
    tensorstore = pytest.importorskip("tensorstore")
    weights = {step: saved["model"]["fc0.weight"] for step, saved in unrecorded().items()}
    for step, weight in weights.items():
        put(f"run/step-{step}/metadata.json", {"step": step})
        folder = Path(f"run/step-{step}").resolve()
        spec = {"driver": "zarr", "kvstore": f"file://{folder}/model/fc/weight/"}
        if has_database:
            database = {"driver": "ocdbt", "base": f"file://{folder}/", "path": "model/fc/weight"}
            spec = {"driver": "zarr3", "kvstore": database}
        array = tensorstore.open(spec, create=True, dtype=weight.dtype, shape=weight.shape).result()
        array.write(weight).result()
    norms = {row["step"]: row["weight_norm"] for row in k.history("run", layers=True).rows}
    assert norms == pytest.approx({step: np.linalg.norm(x) for step, x in weights.items()})


def test_olmo_core_s_folder_is_one_checkpoint():
    for step, saved in unrecorded().items():
        put(f"run/step{step}/model_and_optim/state.pt", saved)
        put(f"run/step{step}/.metadata.json", {})
        for rank in range(2):
            put(f"run/step{step}/train/rank{rank}.pt", {"global_step": step})
    assert [x.text for x in planned("run")] == [f"run/step{step}" for step in STEPS]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_flattened", [False, True])
def test_adam_in_distributed_checkpoints(torch, is_flattened):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(5, 3)})
    optimiser = torch.optim.AdamW(model.parameters())
    options = StateDictOptions(flatten_optimizer_state_dict=is_flattened)
    for epoch in range(2):
        for _ in range(10):
            optimiser.zero_grad()
            model.fc(torch.randn(8, 5)).square().mean().backward()
            optimiser.step()
        state = get_optimizer_state_dict(model, optimiser, options=options)
        saved = {"model": model.state_dict(), "optim": state}
        checkpoint.save(saved, checkpoint_id=f"run/epoch_{epoch}/model_and_optim")
    rows = k.history("run", layers=True).rows
    assert sorted((row["step"], row["layer"]) for row in rows) == [
        (step, name) for step in (10, 20) for name in ("fc.bias", "fc.weight")
    ]
    assert all(row["weight_norm"] for row in rows)


def test_epochs_stand_in_where_no_step_is_saved(kfac):
    for epoch, saved in enumerate(unrecorded().values(), 1):
        put(f"run/epoch_{epoch}.pt", saved["model"])
    result = kfac("history run --json")
    assert [row["step"] for row in result.rows] == [1, 2, 3, 4]
    assert "record no step" in result.err


def test_finding_opens_few_files_and_reads_no_array(monkeypatch):
    saved = unrecorded()[10]
    for step in range(1, 301):
        put(f"run/model_step{step}.pt", saved["model"])
        put(f"run/optim_step{step}.pt", saved["optimizer"])
    openings = []
    open_at = Sources.at
    monkeypatch.setattr(Sources, "at", lambda *given: openings.append(given) or open_at(*given))
    monkeypatch.setattr(LazyArray, "read", lambda *_: pytest.fail("an array was read"))
    assert (len(planned("run")), len(openings)) == (300, 1)


def test_a_cluster_opens_several_files(kfac, cluster):
    save_in_parts()
    line = "history run --layers --json"
    assert kfac(line, "--scheduler", cluster.scheduler_address).json == kfac(line, "--jobs", 1).json
