import numpy as np
import pytest

from tests.support import DATA, gram, noise, save_h5

GOOD, EYE = np.diag([1.0, 2.0]), np.eye(2)


def skewed(amount):
    return np.float32([[1, amount], [0, 1]])


# The rule, the arrays and flags that fire it, then a near miss.
CASES = [
    ("non-finite", ({"v": [np.inf], "m": GOOD}, ""), ({"v": [1e308], "m": GOOD}, "")),
    ("asymmetric", ({"m": skewed(1e-5)}, ""), ({"m": skewed(1e-6)}, "")),
    (
        "asymmetric",
        ({"A": skewed(9), "G": GOOD}, ""),
        ({"A": skewed(1e-3), "G": GOOD}, "--precision float16 --ignore low-precision"),
    ),
    (
        "indefinite",
        ({"m": np.diag(np.float32([1, -2e-6]))}, "--damping 1"),
        ({"m": np.diag(np.float32([1, -5e-7]))}, "--damping 1"),
    ),
    ("zero", ({"m": 0 * EYE}, ""), ({"m": 1e-300 * GOOD}, "")),
    ("zero", ({"s": [0 * EYE, 0 * EYE]}, "--damping 1"), ({"s": [0 * EYE, GOOD]}, "--damping 1")),
    (
        "not-invertible",
        ({"m": np.diag(np.float32([1, -5e-7]))}, "--damping 4e-7"),
        ({"m": np.diag(np.float32([1, -5e-7]))}, "--damping 6e-7 --ignore damping-in-noise"),
    ),
    (
        "damping-in-noise",
        ({"m": np.diag(np.float32([1, 0]))}, "--damping 9e-7"),
        ({"m": np.diag(np.float32([1, 0]))}, "--damping 1e-6"),
    ),
    (
        "flat",
        ({"A": GOOD, "G": GOOD / 99}, "--damping 0.21"),
        ({"A": GOOD, "G": GOOD / 99}, "--damping 0.2"),
    ),
    ("flat", ({"m": GOOD}, "--damping 21"), ({"m": [[1.0]]}, "--damping 21")),
    ("not-orthogonal", ({"QA": 1.001 * EYE}, ""), ({"QA": np.float16(1.001 * EYE)}, "")),
    (
        "wrong-basis",
        ({"A": GOOD, "QA": [[0.6, 0.8], [-0.8, 0.6]]}, ""),
        ({"A": GOOD, "QA": -EYE[::-1]}, ""),
    ),
    (
        "wrong-eigenvalues",
        ({"A": GOOD, "QA": EYE, "eigenvalues_A": [2.0, 1.0]}, ""),
        ({"A": GOOD, "QA": EYE[::-1], "eigenvalues_A": [2.0, 1.0]}, ""),
    ),
    (
        "wrong-eigenvalues",
        ({"corrected_eigenvalues": np.float32([[1, -1e-4]])}, ""),
        ({"corrected_eigenvalues": np.float32([[1, -1e-8]])}, ""),
    ),
    (
        "wrong-inverse",
        ({"A": GOOD, "inverse_A": np.diag([1 / 3, 1 / 2])}, ""),
        ({"A": GOOD, "inverse_A": np.diag([1 / 2, 1 / 3])}, ""),
    ),
    (
        "max-condition",
        ({"m": GOOD}, "--max-condition 1.9"),
        ({"m": GOOD}, "--max-condition 1.9 --damping 0.2"),
    ),
    (
        "max-condition",
        ({"A": GOOD, "G": GOOD}, "--max-condition 3 --damping 0.1 --damping-mode exact"),
        ({"A": GOOD, "G": GOOD}, "--max-condition 3 --damping 0.1"),
    ),
    (
        "singular",
        ({"m": np.diag(np.float32([1, 5e-7]))}, ""),
        ({"m": np.diag(np.float32([1, 2e-6]))}, ""),
    ),
    ("singular", ({"m": np.diag([1.0, 0])}, ""), ({"m": np.diag([1.0, 0])}, "--damping 1e-3")),
    ("low-precision", ({"m": np.float16(GOOD)}, ""), ({"m": GOOD, "v": np.float16([1])}, "")),
    ("flat", ({"A": GOOD, "G": GOOD}, "--damping 20"), ({"A": GOOD, "G": GOOD}, "--damping 19")),
]


@pytest.mark.parametrize(("rule", "fires", "misses"), CASES, ids=[case[0] for case in CASES])
def test_each_rule_fires_and_has_a_near_miss(kfac, rule, fires, misses):
    save_h5("sick.h5", fires[0])
    result = kfac(f"check sick.h5 --json {fires[1]}")
    severity = (
        "warning" if rule in ("singular", "low-precision", "flat", "damping-in-noise") else "error"
    )
    assert [(f["rule"], f["severity"]) for f in result.json["findings"]] == [(rule, severity)]
    assert severity in {row["status"] for row in result.rows}
    assert result.code == (severity == "error")
    assert kfac(f"check sick.h5 --strict {fires[1]}").code == 1
    assert kfac(f"check sick.h5 --ignore {rule} {fires[1]}").code == 0
    save_h5("well.h5", misses[0])
    result = kfac(f"check well.h5 --json --strict {misses[1]}")
    assert (result.code, result.findings) == (0, {})


def test_weights_get_only_a_warning(kfac):
    save_h5(
        "model.h5", {"w": noise(8, 8), "half": noise(8, 8, dtype="f2"), "conv1d": noise(64, 2, 2)}
    )
    result = kfac("check model.h5 --max-condition 2 --allow-empty --json")
    assert result.code == 0
    assert {(f["rule"], f["severity"]) for f in result.json["findings"]} == {
        ("asymmetric", "warning")
    }
    assert kfac("check model.h5:w").code == 1


def test_evidence(kfac):
    dead = gram(5)
    dead[[1, 3]] = dead[:, [1, 3]] = 0
    save_h5("f.h5", {"dead": dead, "nan": [[1, 1], [np.nan, np.inf]]})
    findings = kfac("check f.h5 --json").findings
    assert "2 dead rows (1, 3)" in findings["singular", "dead"]["message"]
    assert (
        "2 non-finite values (1 NaN, 1 Inf), the first at index [1, 0]"
        in findings["non-finite", "nan"]["message"]
    )


def test_a_repeated_finding_is_grouped_in_the_table_only(kfac):
    save_h5("f.h5", {f"l{i}": np.diag([1.0, 0]) for i in range(50)} | {"z": 0 * EYE})
    lines = kfac("check f.h5").out.splitlines()
    assert len(lines) < 16
    assert lines.index("error zero") < lines.index("warning singular (50)")
    assert lines[-1] == "Failed: 1 error, 50 warnings. Checked 51 factors."
    assert len(kfac("check f.h5 --json").findings) == 51


def test_float16_overflow_is_named(kfac):
    result = kfac("check --json", DATA / "kronfluence/factors_fp16_overflow")
    bad = {name: f for (rule, name), f in result.findings.items() if rule == "non-finite"}
    assert (result.code, set(bad)) == (1, {"conv1/A", "fc2/A"})
    assert "65,504" in bad["conv1/A"]["message"]


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
def test_the_largest_suggested_damping_works(kfac, mode):
    def check(damping):
        line = f"check --json --damping {damping} --damping-mode {mode} --curvature kfac"
        return kfac(line, DATA / "kronfluence/factors_bf16").json["findings"]

    findings = check(1e-8)
    assert {f["rule"] for f in findings if f["severity"] == "error"} == {"not-invertible"}
    works = max(f["damping"] for f in findings if f["rule"] == "not-invertible")
    assert "not-invertible" not in {f["rule"] for f in check(works)}


def test_a_recorded_damping_is_used_unless_a_flag_beats_it(kfac):
    dump = DATA / "kfac-pytorch/kfac_step400.pt"
    result = kfac("check --json", dump)
    assert set(result.findings) == {("flat", name) for name in ("conv1", "conv2", "fc1", "fc2")}
    assert [result.json["parameters"][key] for key in ("damping", "damping_mode")] == [
        0.03,
        "exact",
    ]
    assert ("flat", "fc1") not in kfac("check --json --damping 1e-6", dump).findings


def test_a_dead_channel_is_no_error(kfac):
    result = kfac("check --json", DATA / "conv_geometries.h5")
    assert (result.code, result.named["depthwise/A/0"]["status"]) == (0, "warning")


def test_an_ordinary_training_checkpoint_passes(kfac):
    moments = {"optimizer/state/0/exp_avg_sq": 3 + noise(9, 9), "layer_scale": noise(8, 1, 1)}
    save_h5("c.h5", moments | {"w": noise(9, 9)})
    assert kfac("check c.h5 --allow-empty").code == 0
    assert kfac("check c.h5:layer_scale").code == 1


def test_what_is_no_factor_is_named(kfac):
    save_h5("f.h5", {"fc/A": noise(3, 4), "v": noise(3)})
    assert kfac("check f.h5").refused("fc/A")


def test_half_a_layer_is_pointed_out(kfac):
    save_h5("f.h5", {"fc/A": GOOD, "fc/G": GOOD})
    for command in ("check", "regularize"):
        line = f"{command} f.h5 --damping 1 --select fc/A --damping-mode"
        assert "taken alone" in kfac(line, "pi").err
        assert "taken alone" not in kfac(line, "factor").err
