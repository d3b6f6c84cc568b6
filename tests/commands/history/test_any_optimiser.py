"""`history` on runs with no curvature, and the promise that `last_good` makes."""

import ml_dtypes
import numpy as np
import pytest

import kfac_cli
from kfac_cli.commands.history.checkpoints import Candidate
from kfac_cli.commands.history.logits import largest_spread
from kfac_cli.commands.history.reading import Request, read_checkpoint
from kfac_cli.model.arrays import InMemory
from kfac_cli.numerics.fingerprint import fingerprint
from kfac_cli.options.config_file import load_config
from kfac_cli.sources.layouts.attention import attention_layers
from kfac_cli.sources.opening import Sources
from kfac_cli.sources.selection import Selection
from tests import optimisers
from tests.commands.history.adam_runs import NAMES, adam_run, at_step, attribute, setting
from tests.support import ROOT, noise, save_run


def story(run, **options):
    result = kfac_cli.history(*run.values(), **options)
    errors = [finding for finding in result.findings if finding.severity == "error"]
    return errors[0].rule if errors else None, result.first_bad, result.last_good


def weights_alone(run):
    return {step: {"step": step, "model": saved["model"]} for step, saved in run.items()}


def scale(factor, names=NAMES):
    def fault(training):
        for name in names:
            training.weights[name] *= factor

    return fault


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("every", [1, 20, 100])
def test_a_healthy_run_is_quiet(seed, every):
    run = adam_run(seed=seed, every=every, stop=min(40 * every, 400))
    for kept in (run, weights_alone(run), dict(list(run.items())[-3:])):
        result = kfac_cli.history(*kept.values(), strict=True)
        assert (result.passed, result.last_good, result.changes) == (True, max(run), [])


FAULTS = {
    "a rate typo": (setting(lr=0.2), "blow-up", 250),
    "a decay typo": (setting(weight_decay=30.0), "collapse", 250),
    "a lost model": (at_step(200, lambda t: t.weights.update(t.fresh())), "collapse", 250),
    "a lost optimiser": (at_step(200, lambda t: t.states.clear()), "restarted", 250),
    "a rate of zero": (setting(lr=0.0), "stalled", 250),
    "skipped steps": (attribute(skips=True), "stalled", 250),
    "a huge epsilon": (setting(eps=1.0), "stalled", 250),
    "a frozen layer": (attribute(frozen={"fc2.weight"}), "frozen", 250),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_a_resume_is_named_and_dated(fault):
    action, rule, step = FAULTS[fault]
    run = adam_run(action)
    assert story(run) == (rule, step, 200)
    assert story({step: run[step] for step in (150, 200, 250)}) == (rule, step, 200)


@pytest.mark.parametrize("fault", ["a rate typo", "a decay typo", "a lost model"])
def test_weights_alone_show_it_too(fault):
    action, rule, step = FAULTS[fault]
    assert story(weights_alone(adam_run(action))) == (rule, step, 200)


@pytest.mark.parametrize("start", [205, 225, 245])
@pytest.mark.parametrize("fault", ["frozen", "no_gradient", "skips"])
def test_a_fault_between_two_checkpoints_leaves_the_earlier_as_the_last_good(fault, start):
    action = attribute(**{fault: fault == "skips" or {"fc2.weight"}})
    rule, _, last_good = story(adam_run(action, start, stop=500))
    expected = {"frozen": "frozen", "no_gradient": "no-gradient", "skips": "stalled"}[fault]
    assert (rule, last_good) == (expected, 200)


def test_a_layer_that_moves_again_and_an_expert_are_warnings():
    def pause(training):
        training.frozen = {"fc2.weight"} if training.step < 320 else set()

    experts = (*NAMES, "experts.0.weight", "experts.1.weight")
    for run in (adam_run(pause), adam_run(attribute(frozen={experts[-1]}), names=experts)):
        result = kfac_cli.history(*run.values())
        assert [(f.rule, f.severity) for f in result.findings] == [("frozen", "warning")]
        assert result.last_good == 400


def test_a_frozen_backbone_is_ordinary():
    assert story(adam_run(attribute(frozen=set(NAMES[:4])), start=0)) == (None, None, 400)


def test_growth_that_builds_up_is_dated_from_where_it_began():
    """It is 1.4 times in an interval, which no one interval would show."""
    run = adam_run(scale(1.4 ** (1 / 50)), start=1000, stop=1500)
    late = {step: saved for step, saved in run.items() if step >= 800}
    for saved in late.values():
        saved["model"] = {name.replace("_proj", ""): x for name, x in saved["model"].items()}
    rule, first_bad, last_good = story(weights_alone(late))
    assert rule == "blow-up"
    assert 1000 <= last_good <= 1100 < first_bad


def test_attention_is_the_earliest_sign_and_needs_no_past():
    run = adam_run(scale(1.6 ** (1 / 50), NAMES[:2]), stop=600)
    result = kfac_cli.history(*run.values())
    assert (result.findings[0].layer, result.first_bad) == ("attn.q_proj.weight", 500)
    assert 200 <= result.last_good <= 350
    assert story({step: run[step] for step in (550, 600)}) == ("blow-up", 550, None)


def with_spreads(*spreads, fault=None, start=300):
    """Return a run's last checkpoints up to step 400, with a gain that gives those spreads."""
    run = dict(list(adam_run(fault, start=start).items())[-len(spreads) :])
    for saved, spread in zip(run.values(), spreads, strict=True):
        model = saved["model"]
        (layer,) = attention_layers(Sources().one(model).weights)
        gain = np.sqrt(spread / largest_spread(layer))
        model["input_layernorm.weight"] = np.full(16, gain, np.float32)
    return run


def test_a_leap_to_a_hard_softmax_at_the_last_checkpoint():
    assert story(with_spreads(2, 3, 40)) == ("blow-up", 400, 350)
    assert story(with_spreads(2, 3, 14)) == (None, None, 400)
    assert story(with_spreads(10, 15, 22)) == (None, None, 400)


def test_a_first_checkpoint_whose_softmax_is_already_hard_is_not_good():
    assert story(with_spreads(30, 400, 900)) == ("blow-up", 350, None)
    assert story(with_spreads(30, 31, 900)) == ("blow-up", 400, 350)
    raised = with_spreads(30, 400, 900, fault=setting(lr=5e-3))
    assert story(raised) == ("blow-up", 350, 300)


def test_a_blow_up_is_dated_from_the_growth_that_led_to_it():
    """From step 50 the norms grow as step^1.25: 2.4 times by step 100, and 3.9 by step 150."""
    run = weights_alone(adam_run())
    for step, saved in run.items():
        norm = (step / 50) ** 1.25 * (30 if step == 400 else 1)
        saved["model"] = {
            name.replace("_proj", ""): weight * (norm / np.linalg.norm(weight))
            for name, weight in saved["model"].items()
        }
    assert story(run) == ("blow-up", 400, 100)
    del run[400]
    assert story(run) == (None, None, 350)


def test_a_counter_dates_the_layers_without_one_that_stopped_with_it():
    run = adam_run(attribute(frozen={"fc1.weight", "fc2.weight"}))
    for saved in run.values():
        del saved["optimizer"]["state"][2]["step"]
    assert story(run) == ("frozen", 250, 200)


def test_large_logits_that_came_with_the_model_are_a_warning(kfac):
    run = with_spreads(200, 201, 202, fault=setting(lr=2e-5), start=0)
    result = kfac_cli.history(*run.values())
    assert [(f.rule, f.severity) for f in result.findings] == [("blow-up", "warning")]
    save_run("run", run)
    shown = kfac("history run --last-good")
    assert (shown.code, shown.out) == (0, "run/step_400.pkl\n")
    assert "a spread of 200" in shown.err
    assert "little past" in shown.err


def test_large_logits_that_stand_still_only_since_the_rate_wound_down():
    """At 2e-2, 300 steps move an entry by 0.02 * sqrt(300) = 0.35, which is more than its size."""

    def schedule(training):
        training.group.update(initial_lr=2e-2, lr=2e-2 if training.step < 290 else 2e-5)

    assert story(with_spreads(200, 201, 202, fault=schedule, start=0)) == ("blow-up", 300, None)


@pytest.mark.parametrize("spreads", [(1e4,), (1e4, 1e4, 1e4)])
def test_logits_that_no_model_comes_with(spreads):
    run = with_spreads(*spreads, fault=setting(lr=2e-5), start=0)
    assert story(run) == ("blow-up", min(run), None)


def test_logits_that_pass_the_limit_slowly_and_then_run_away():
    assert story(with_spreads(30, 31, 55, 500)) == ("blow-up", 350, 300)


def with_loss(run, loss):
    return {step: saved | {"loss": loss} for step, saved in run.items()}


def test_a_usual_epsilon_dominates_unless_the_data_is_fitted():
    run = adam_run(attribute(gradient_scale=1e-12), start=0)
    assert story(with_loss(run, 4.8)) == ("stalled", 50, None)
    assert story(with_loss(run, 1e-9)) == (None, None, 400)


def test_no_weight_gets_a_gradient():
    run = adam_run(attribute(gradient_scale=0.0), start=190)
    assert story(with_loss(run, 2.5)) == ("stalled", 250, 150)
    assert kfac_cli.history(*with_loss(run, 0.0).values(), strict=True).passed
    findings = kfac_cli.history(*run.values()).findings
    assert [(f.rule, f.severity) for f in findings] == [("stalled", "warning")]


def test_a_state_with_no_name_is_not_counted_as_another_layer():
    run = adam_run()
    for saved in run.values():
        del saved["optimizer"]["param_groups"][0]["param_names"]
        saved["model"]["frozen.weight"] = np.float32(noise(16, 16))
    assert "6 layers and 5 unnamed states" in str(kfac_cli.history(*run.values()))


@pytest.mark.parametrize("form", ["separate", "fused", "transposed"])
def test_the_spread_is_that_of_sampled_logits(form):
    q, k, v = (noise(128, 128, seed=seed) / 4 for seed in range(3))
    gain = 1 + noise(128) ** 2
    modules = {
        "separate": {"h.0.attn.q_proj.weight": q, "h.0.attn.k_proj.weight": k},
        "fused": {"h.0.attn.qkv.weight": np.vstack([q, k, v])},
        "transposed": {"h.0.attn.c_attn.weight": np.vstack([q, k, v]).T.copy()},
    }[form]
    weights = Sources().one(modules | {"h.0.ln_1.weight": gain}).weights
    (layer,) = attention_layers(weights)
    x, y = (noise(20_000, 128, seed=seed) * gain for seed in (5, 6))
    heads = ((x @ q.T) * (y @ k.T)).reshape(-1, 2, 64).sum(axis=2) / 8
    assert largest_spread(layer) == pytest.approx(heads.std(axis=0).max(), rel=0.03)
    normalised = Sources().one(modules | {"h.0.attn.q_norm.weight": gain}).weights
    assert not list(attention_layers(normalised))


def test_updates_that_are_lost_to_rounding():
    def in_bfloat16(training):
        for weight in training.weights.values():
            weight[...] = weight.astype(ml_dtypes.bfloat16)
        training.group["lr"] = 2e-5

    run = adam_run(in_bfloat16, start=0)
    for saved in run.values():
        saved["model"] = {name: x.astype(ml_dtypes.bfloat16) for name, x in saved["model"].items()}
    assert story(run) == ("stalled", 100, None)


def test_a_rate_that_float32_rounds_away():
    assert story(adam_run(setting(lr=1e-11))) == ("stalled", 250, 200)
    assert story(with_loss(adam_run(setting(lr=1e-11)), 1e-6)) == (None, None, 400)
    last_steps = adam_run(setting(lr=1e-10), start=380, every=20)
    assert story(last_steps) == (None, None, 400)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([400], ("missing", 400, 350)),
        ([300], ("missing", 300, 250)),
        ([300, 350, 400], (None, None, 400)),
    ],
    ids=["the last", "one", "removed for good"],
)
def test_weights_alone_that_were_saved_in_part(steps, expected):
    run = weights_alone(adam_run())
    for step in steps:
        del run[step]["model"]["fc3.weight"]
    assert story(run) == expected


def test_a_weight_that_moves_with_no_state():
    run = adam_run()
    for step in (350, 400):
        del run[step]["optimizer"]["state"][3]
    assert story(run) == ("missing", 350, 300)


def test_changes_leave_out_what_a_schedule_does():
    def schedule(training):
        step = training.step
        training.group["lr"] = 2e-3 * min(step / 120, 1 - step % 200 / 250)
        training.group["weight_decay"] = 0.1 + step / 2000
        training.group["eps"] = 1e-8 if step < 270 else 1e-6

    result = kfac_cli.history(*adam_run(schedule, start=0).values())
    expected = {"step": 300, "setting": "eps", "before": 1e-8, "after": 1e-6}
    assert result.changes == result.to_dict()["changes"] == [expected]
    (jump,) = kfac_cli.history(*adam_run(setting(lr=0.2)).values()).changes
    assert jump == {"step": 250, "setting": "lr", "before": 2e-3, "after": 0.2}


def test_the_sample_run_fails_with_only_its_last_three():
    result = kfac_cli.history(sorted((ROOT / "sample_data" / "run").glob("step_[456]00.pt")))
    assert (result.first_bad, result.last_good) == (500, 400)
    assert "little past" in str(result).splitlines()[1]


def test_a_step_0_with_no_state_is_ordinary():
    run = adam_run(every=1, stop=1) | adam_run()
    run[1]["step"] = 0
    run[1]["optimizer"]["state"].clear()
    result = kfac_cli.history(*run.values(), layers=True, strict=True)
    assert (result.passed, len(result.rows)) == (True, 9 * len(NAMES))


def test_last_good_passes_over_what_check_fails(kfac):
    run = adam_run()
    for step in (350, 400):
        run[step]["optimizer"]["state"][2]["exp_avg_sq"][0, 0] *= -1
    save_run("run", run)
    assert story(run) == ("inconsistent", 350, 300)
    assert [row["status"] for row in kfac("history run --json").rows[-3:]] == ["ok", *["error"] * 2]
    assert kfac("history run --last-good")[:2] == (0, "run/step_300.pkl\n")
    assert story(run, ignore="inconsistent") == (None, None, 400)


def test_last_good_has_a_sound_basis_and_weights():
    run = {steps: optimisers.soap(steps) for steps in (20, 30, 40)}
    for steps, saved in run.items():
        saved["model"] = {name: x + steps * np.float32(1e-3) for name, x in saved["model"].items()}
    assert story(run) == (None, None, 40)
    run[40]["optimizer"]["state"][1]["Q"][0] *= 2
    assert story(run) == ("not-orthogonal", 40, 30)
    run[30]["model"] = {name: 0 * x for name, x in run[30]["model"].items()}
    assert story(run) == ("collapse", 30, 20)


def test_a_preconditioner_that_is_still_the_identity():
    run = adam_run(stop=150)
    for saved in run.values():
        for state in saved["optimizer"]["state"].values():
            del state["exp_avg_sq"]
            state |= {"Q": [np.eye(16), np.ones(16)], "exprs": "ab"}
    assert story(run) == ("stale", 100, None)


def test_the_same_entries_in_another_order_are_not_the_same_array():
    values = noise(6, 6)
    same, turned = (fingerprint(InMemory(x.copy())) for x in (values, values[::-1]))
    assert same.is_same(fingerprint(InMemory(values)))
    assert not same.is_same(turned)


@pytest.mark.parametrize(
    ("start", "every", "stop", "expected"),
    [(225, 50, 300, (300, 200)), (2100, 1000, 3000, (3000, 2000))],
)
def test_a_lost_gradient_shows_in_the_momentum_while_the_weight_still_moves(
    start, every, stop, expected
):
    run = adam_run(attribute(no_gradient={"fc2.weight"}), start, every, stop)
    assert story(run) == ("no-gradient", *expected)


def test_a_frozen_layer_is_frozen_under_a_counter_that_all_share():
    run = adam_run(attribute(frozen={"fc2.weight"}), start=225)
    for step, saved in run.items():
        saved["optimizer"]["param_groups"][0]["step"] = step
        for state in saved["optimizer"]["state"].values():
            del state["step"]
    assert story(run) == ("frozen", 300, 200)


def test_saves_between_two_steps_of_accumulated_gradients_are_no_stall():
    steps = adam_run(every=1, stop=12)
    run = {batch: steps[batch // 8] | {"step": batch} for batch in range(8, 100, 3)}
    assert story(run) == (None, None, 98)
    stalled = {batch: steps[min(batch // 8, 6)] | {"step": batch} for batch in run}
    assert story(stalled)[0] == "stalled"


def test_a_selection_does_not_speak_for_the_whole_optimiser():
    never_trained = adam_run(attribute(frozen={"fc2.weight"}), start=0)
    assert story(never_trained, select="fc2.*") == (None, None, 400)
    frozen = adam_run(attribute(frozen={"fc2.weight"}), start=210)
    [finding] = kfac_cli.history(*frozen.values(), select="fc2.*").findings
    assert "The optimiser goes on with layers that are left out" in finding.message
    assert story(frozen, select="fc2.*") == ("stalled", 300, 200)


def test_a_list_of_checkpoints_is_a_run():
    result = kfac_cli.history(list(adam_run(setting(lr=0.2)).values()))
    assert (result.first_bad, result.last_good) == (250, 200)


def test_a_checkpoint_that_lacks_a_trained_weight_is_not_good():
    run = adam_run()
    del run[400]["model"]["fc3.weight"]
    assert story(run) == ("missing", 400, 350)
    optimiser = run[400]["optimizer"]
    del optimiser["state"][4]
    optimiser["param_groups"][0] |= {"params": [0, 1, 2, 3], "param_names": NAMES[:4]}
    assert story(run) == (None, None, 400)


def test_the_verdict_says_that_it_leaves_out_complex_weights(kfac):
    run = adam_run()
    for saved in run.values():
        saved["model"]["phase.weight"] = np.full((3, 3), np.nan, np.complex64)
    save_run("run", run)
    assert "leaves out 1 array that cannot be read: model/phase.weight" in kfac("history run").err


def test_an_override_sets_a_layers_precision(tmp_path):
    path = tmp_path / "k.toml"
    path.write_text('[[tool.kfac.overrides]]\nselect = "fc2.*"\nprecision = "bfloat16"\n')
    request = Request(Selection(), load_config(path), False, None, ".")
    outcome = read_checkpoint(Candidate(optimisers.soap(), "c", step=50), request)
    eps = {stats.layer.model_name: stats.axes[0].eps for stats in outcome.stats.layers}
    assert eps == {"fc1.weight": 2**-23, "fc2.weight": 2**-7, "fc3.weight": 2**-23}


def covariance_at(step, count=1):
    """Return `count` matrices [6, 6] that drift with the step."""
    samples = noise(count, 6, 200) + noise(count, 6, 200, seed=step) / 10
    return samples @ samples.mT


@pytest.mark.parametrize("forms", [["A_{}"], ["step_{:06}"], ["A_{}", "G_{}"], ["fc100_{}"]])
def test_a_matrix_that_is_dumped_at_each_step_is_one_layer(kfac, tmp_path, forms):
    (tmp_path / "dumps").mkdir()
    for step in range(100, 600, 100):
        for form in forms:
            size = 1e6 if step == 500 else 1
            np.save(f"dumps/{form.format(step)}.npy", size * covariance_at(step)[0])
    report = kfac("history dumps --json").json
    assert (report["findings"][0]["rule"], report["last_good"]) == ("blow-up", 400)


def test_faults_in_many_members_of_a_stack_are_counted():
    run = [{"step": step, "F": covariance_at(step, 9)} for step in (100, 200, 300)]
    run[-1]["F"][:, 0, 1] += 100
    text = str(kfac_cli.history(*run))
    assert "also 8 more of the kind" in text
