"""What `compare` says of all the pairs together: saved settings, and the backward pass."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import kfac_cli
from kfac_cli.commands.compare import survey
from tests.support import DATA, gram, noise

A, G = gram(5), gram(8, seed=1)
BETA2 = DATA / "cases/beta2_ignored"
BACKWARD = "the backward pass differs"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary(result):
    return " ".join(result.to_dict()["summary"])


def hints(result):
    return {row["hint"] for row in result.rows}


def write(path, g, a=A, **attributes):
    with h5py.File(path, "w") as file:
        for name, values in {"fc/A": a, "fc/G": g}.items():
            file[name] = values
            file[name].attrs.update(attributes)
    return path


def draw(seed, samples=400):
    gradients = noise(samples, 8, seed=seed) @ np.linalg.cholesky(G).T
    return gradients.T @ gradients / samples


def curvlinops(g, **arguments):
    return {"input_covariances": {"fc": A}, "gradient_covariances": {"fc": g}, **arguments}


def adam(second, **group):
    state = {0: {"step": 9, "exp_avg": 0.1 * np.sqrt(second), "exp_avg_sq": second}}
    return {"state": state, "param_groups": [{"params": [0], **group}]}


def test_a_schedule_that_replaced_beta2():
    result = kfac_cli.compare(BETA2 / "bad/soap.pt", BETA2 / "reference.pt")
    assert "optimizer/state/1/exp_avg_sq differs most" in summary(result)
    assert "Only actual sets beta2_scale = 0.8" in summary(result)
    assert hints(result) == {None}
    factors = kfac_cli.compare(BETA2 / "bad/soap.pt", BETA2 / "reference.pt", select="*/GG/*")
    assert hints(factors) == {None}


def test_a_comparison_that_passes_reads_no_settings(monkeypatch):
    monkeypatch.delattr(survey, "mismatches")
    result = kfac_cli.compare(BETA2 / "good/soap.pt", BETA2 / "reference.pt")
    assert summary(result).startswith("10 arrays compared: none failed.")


@pytest.mark.parametrize(
    ("group", "hint", "words"),
    [
        ({}, "rounding", "2 failed"),
        ({"betas": (0.9, 0.99)}, None, "betas is [0.9, 0.99] against [0.9, 0.999]"),
        ({"fused": True}, "rounding", "Only actual sets fused = True"),
        ({"amsgrad": False}, "rounding", "Only actual sets amsgrad = False"),
    ],
)
def test_rounding_gives_way_to_a_setting(group, hint, words):
    second = 1 + noise(4, 6) ** 2
    nearly = second * (1 + 2e-3 * noise(4, 6, seed=1))
    usual = {"lr": 0.1, "betas": (0.9, 0.999)}
    result = kfac_cli.compare(adam(nearly, **usual | group), adam(second, **usual))
    assert hints(result) == {hint}
    assert words in summary(result)


def test_rounding_gives_way_to_a_fault_in_the_same_parameter():
    second = 1 + noise(4, 6) ** 2
    actual = adam(second * (1 + 2e-3 * noise(4, 6, seed=1)), lr=0.1)
    actual["state"][0]["exp_avg"] = 0.01 * noise(4, 6, seed=2)
    assert hints(kfac_cli.compare(actual, adam(second, lr=0.1))) == {None}


def test_attributes_but_not_paths_times_or_versions():
    origin = {"kfac_version": "1", "input": "/a/b", "when": "2024-01-01", "wall_time": 1.0}
    other = {"kfac_version": "2", "input": "/a/c", "when": "2024-01-02", "wall_time": 2.0}
    write("a.h5", draw(1), damping=0.1, decay=np.float32(0.95), mode=np.bytes_("pi"), **origin)
    write("e.h5", G, damping=0.2, decay=0.95, stride=[1, 2], **other)
    assert kfac_cli.compare("a.h5", "e.h5").to_dict()["summary"][-4:-1] == [
        "Saved settings differ: damping is 0.1 against 0.2.",
        "Only actual sets mode = pi.",
        "Only expected sets stride = [1, 2].",
    ]


def test_another_fisher_is_not_blamed_on_padding():
    larger = G + 2 * gram(8, seed=2)
    assert hints(kfac_cli.compare({"G": larger}, {"G": G})) == {"extra-samples"}
    result = kfac_cli.compare({"A": A, "G": larger}, {"A": A, "G": G})
    assert hints(result) == {None}
    assert BACKWARD in summary(result)
    assert "padding" not in summary(result)
    assert "noise" not in summary(result)


@pytest.mark.parametrize(
    ("a", "g", "said"),
    [(A, 64 * G, True), (2 * A, draw(1), False), (A, G + np.eye(8), False), (A, G, False)],
)
def test_the_backward_pass_is_named_only_where_it_explains_g(a, g, said):
    result = kfac_cli.compare({"A": a, "G": g}, {"A": A, "G": G})
    assert (BACKWARD in summary(result)) == said


def test_one_g_that_agrees_clears_the_backward_pass():
    expected = {"x/A": A, "x/G": G, "y/A": A, "y/G": G}
    assert BACKWARD not in summary(kfac_cli.compare(expected | {"y/G": draw(1)}, expected))


@pytest.mark.parametrize(
    ("recorded", "ours", "words", "noisy"),
    [
        ("type-2", "empirical", "actual records exact, and expected empirical", False),
        ("mc", "empirical", "actual records sampled, and expected empirical", False),
        ("mc", "exact", "actual records sampled, and expected exact", True),
        ("mc", "sampled", "Both record the sampled Fisher", True),
        ("type-2", "exact", "Both record the exact Fisher", False),
    ],
)
def test_curvlinops_record_against_kfacs(recorded, ours, words, noisy):
    result = kfac_cli.compare(
        curvlinops(draw(1), fisher_type=recorded), write("e.h5", draw(2), fisher=ours)
    )
    assert words in summary(result)
    assert ("noise" in summary(result)) == noisy


def test_kronfluences_record():
    from safetensors.numpy import load_file, save_file

    for folder, empirical in (("a", False), ("e", True)):
        shutil.copytree(DATA / "kronfluence/factors_onebatch", folder)
        arguments = {"strategy": "ekfac", "use_empirical_fisher": empirical}
        Path(folder, "factor_arguments.json").write_text(json.dumps(arguments))
    sums = load_file("a/gradient_covariance.safetensors")
    others = {name: np.float32(gram(len(total))) for name, total in sums.items()}
    save_file(others, "a/gradient_covariance.safetensors")
    text = summary(kfac_cli.compare("a", "e"))
    assert BACKWARD in text
    assert "actual records sampled, and expected empirical" in text
    assert "use_empirical_fisher is False against True" in text


@pytest.mark.parametrize(
    ("record", "samples", "words"),
    [
        ({"fisher": "sampled"}, 400, "These differences are of that size"),
        ({"fisher": "sampled"}, 400_000, "so does another fault"),
        ({}, 400, "about the noise between two draws"),
        ({}, 400_000, None),
        ({"fisher": "empirical"}, 400, None),
    ],
)
def test_two_draws_of_400_samples(record, samples, words):
    attributes = {"command": "factors", "normalize": "samples", "samples": samples, **record}
    pair = write("a.h5", draw(1), **attributes), write("e.h5", draw(2), **attributes)
    text = summary(kfac_cli.compare(*pair))
    assert words in text if words else "noise" not in text


@pytest.mark.parametrize("record", [{}, {"fisher": "sampled"}])
def test_a_mean_loss_on_top_of_noise_is_not_put_down_to_noise(record):
    attributes = {"command": "factors", "normalize": "samples", "samples": 64, **record}
    expected = write("e.h5", draw(2, 64), **attributes)
    noise_alone = summary(kfac_cli.compare({"fc": {"A": A, "G": draw(1, 64)}}, expected))
    scaled = summary(kfac_cli.compare({"fc": {"A": A, "G": draw(1, 64) / 64**2}}, expected))
    words = "of that size" if record else "about the noise"
    assert words in noise_alone
    assert words not in scaled


@pytest.mark.parametrize(
    ("divisor", "words"),
    [
        (9, "positions in an example: actual is divided"),
        (1 / 16, "examples: expected is divided"),
        (144, "samples: actual is divided"),
        (16**2, "a mean loss over 16"),
    ],
)
def test_a_recorded_count_that_is_a_square_is_no_mean_loss(divisor, words):
    reference = kfac_cli.factors(noise(16, 9, 5), noise(16, 9, 4, seed=1), normalize="examples")
    mine = {"A": reference.arrays["A"], "G": reference.arrays["G"] / divisor}
    assert words in kfac_cli.compare(mine, reference).rows[1]["cause"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_moving_average_that_starts_from_the_identity(dtype):
    def row(start, factor):
        average = 0.95 * start + 0.05 * factor
        return kfac_cli.compare(dtype(average), dtype(G / 100)).rows[0]

    averaged = row(np.eye(8), G / 100)
    assert averaged["hint"] == "damped"
    assert "0.95 I + 0.05 * expected" in averaged["cause"]
    assert row(np.eye(8), draw(1) / 100)["hint"] != "damped"
    assert row(2 * np.eye(8), G / 100)["hint"] != "damped"
