"""Bases, eigenvalues and roots: real states, and optimisers worked by hand in NumPy."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kfac_cli as k
from kfac_cli.numerics.derived import bases, roots
from tests.support import DATA, gram, noise, shampoo, soap, with_spectrum

EXPECTED = json.loads((DATA / "optimisers/expected.json").read_text())
NAMES = [f"{layer}.{x}" for layer in ("conv", "fc1", "fc2") for x in ("weight", "bias")]
CONFIG = """[[tool.kfac.layouts]]
name = "ours"
covariance = ["state/{layer}/L", "state/{layer}/R"]
eigenvectors = ["state/{layer}/QL", "state/{layer}/QR"]
inverse = ["state/{layer}/PL", "state/{layer}/PR"]
exponent = -0.25
"""


def errors(source, **options):
    return [(f.rule, f.name) for f in k.check(source, **options).findings if f.severity == "error"]


def power(matrix, exponent):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values**exponent) @ vectors.T


@pytest.fixture(params=[1000, 4], ids=["whole", "probed"])
def either_path(request, monkeypatch):
    for module in (bases, roots):
        monkeypatch.setattr(module, "NARROW", request.param)


@pytest.mark.parametrize("file", EXPECTED)
def test_real_optimisers(file, either_path):
    result, expected = k.check(DATA / "optimisers" / file, names=NAMES), EXPECTED[file]
    assert (result.passed, result.errors) == (expected["healthy"], [])
    blamed = {f.layer for f in result.findings if f.severity == "error"}
    assert blamed == {expected["param_name"]} - {None}


@pytest.mark.parametrize("seed", range(6))
def test_lag_is_no_fault(seed, either_path):
    for steps in (1, 4, 5, 6, 19, 20):
        for shrink in (0.7, 1.0, 1.3):
            assert not errors(shampoo(steps, seed=seed, shrink=shrink))
            assert not errors(soap(steps, seed=seed, shrink=shrink))


@pytest.mark.parametrize(
    ("steps", "fault", "words"),
    [
        (20, lambda x: 1.01 * x, "which is a refresh"),
        (23, lambda x: 0.8 * x, "cannot have decayed"),
        (20, lambda x: x @ x, "power -1/2, where -1/4"),
        (23, lambda x: 0 * x, "zero"),
        (23, lambda x: -x, "positive definite"),
        (23, lambda x: np.triu(x), "symmetric"),
    ],
)
def test_faulty_roots(steps, fault, words, either_path):
    held = (state := shampoo(steps))["state"][0]["block_0"]["shampoo"]["inv_factor_matrices"]
    held[1] = fault(held[1])
    (finding,) = k.check(state, ignore="singular").findings
    assert (finding.rule, finding.name[-21:]) == ("wrong-inverse", "inv_factor_matrices/1")
    assert words in finding.message


def test_roots_are_skipped_before_their_first_refresh():
    assert sum("first update" in x["reason"] for x in k.check(shampoo(4)).skipped) == 2
    assert not any("first update" in x["reason"] for x in k.check(shampoo(5)).skipped)


def test_an_unknown_configuration_gives_no_false_error():
    state = shampoo(20)
    held = state["state"][0]["block_0"]["shampoo"]["inv_factor_matrices"]
    held[0] = held[0] @ held[0]
    assert errors(state)
    state["param_groups"][0]["preconditioner_config"] = type("NewConfig", (), {})()
    assert not errors(state)
    assert "only in part" in k.check(state).messages("note")[0]


def test_a_transposed_lagging_basis(either_path):
    state = soap(23)
    state["state"][0]["Q"][0] = state["state"][0]["Q"][0].T
    assert errors(state) == [("wrong-basis", "state/0/Q/0")]


def test_one_dead_block_of_a_parameter_is_no_fault():
    state, zeros = shampoo(20), {"shampoo": {"factor_matrices": [np.zeros((3, 3))]}}
    state["state"][0]["block_1"] = zeros
    assert not errors(state)
    state["state"][1] = {"block_0": zeros}
    assert errors(state) == [("zero", "state/1/block_0/shampoo/factor_matrices/0")]


@pytest.mark.parametrize(
    ("file", "fault", "rule"),
    [
        ("activation_eigenvectors", np.transpose, "wrong-basis"),
        ("gradient_eigenvectors", lambda q: q * np.r_[1.01, np.ones(11)], "not-orthogonal"),
        ("gradient_eigenvectors", lambda q: q * np.nan, "non-finite"),
        ("activation_eigenvalues", np.flip, "wrong-eigenvalues"),
        ("activation_eigenvalues", lambda w: 2 * w, "wrong-eigenvalues"),
        ("lambda_matrix", np.zeros_like, "wrong-eigenvalues"),
        ("lambda_matrix", np.negative, "wrong-eigenvalues"),
        ("lambda_matrix", np.transpose, "wrong-eigenvalues"),
        ("lambda_matrix", None, "missing"),
    ],
)
def test_faults_in_ekfac(tmp_path, file, fault, rule, either_path):
    folder = shutil.copytree(DATA / "ekfac/kronfluence_healthy", tmp_path / "d")
    arrays = load_file(path := folder / f"{file}.safetensors")
    old = arrays.pop("f1")
    save_file(arrays | ({"f1": np.ascontiguousarray(fault(old), "f4")} if fault else {}), path)
    assert [(f.rule, f.layer) for f in k.check(folder).findings] == [(rule, "f1")]


def test_hooks_that_never_ran(kfac):
    result = kfac("check --json", DATA / "cases/hooks_never_ran/kfac.pt")
    assert (result.code, list(result.findings)) == (1, [("missing", "attn.out_proj")])
    assert kfac("check --exclude attn*", DATA / "cases/hooks_never_ran/kfac.pt").code == 0
    assert kfac("check", DATA / "cases/hooks_never_ran/alone.pt").refused("no factor")


def test_a_broken_soap_state():
    bad, good = (DATA / f"cases/broken_soap/{name}.pt" for name in ("bad", "good"))
    assert [rule for rule, _ in errors(bad)] == [
        "not-orthogonal",
        "wrong-eigenvalues",
        "inconsistent",
    ]
    assert (errors(good), k.compare(bad, good).passed) == ([], False)


def test_a_declared_layout(kfac):
    Path("c.toml").write_text(CONFIG)
    factors = {"L": gram(6), "R": gram(8, seed=1)}
    state = factors | {f"P{x}": power(m, -0.25) for x, m in factors.items()}
    state |= {f"Q{x}": np.linalg.eigh(m)[1] for x, m in factors.items()}
    faulty = state | {"PL": power(factors["L"], -0.5), "QR": state["QR"].T}
    source = {"run": {"state": {"fc1": state, "fc2": faulty, "fc3": {"L": None, "R": None}}}}
    found = [(f.rule, f.layer) for f in k.check(source, config="c.toml").findings]
    assert found == [("missing", "fc3"), ("wrong-basis", "fc2"), ("wrong-inverse", "fc2")]
    assert list(k.load(source, config="c.toml"))[:2] == ["run/state/fc1/L", "run/state/fc1/R"]
    Path("c.toml").write_text(CONFIG.replace("{layer}/R", "R"))
    assert kfac("condition x --config c.toml").refused("{layer}", "state/R")


def test_advice_follows_the_evidence():
    g = noise(64, 1, dtype="f4")
    (finding,) = k.check(g @ g.T).findings
    assert (finding.rank, "63 eigenvalues repeat" in finding.message) == (1, True)
    (finding,) = k.check(np.diag([1.0, 0.0]), damping=0).findings
    assert finding.message.endswith("Raise the damping.")
    source = {name: np.diag([1.0, -x]) for name, x in zip("abc", (0.1, 0.3, 0.2), strict=True)}
    assert [f.name for f in k.check(source).findings] == ["b", "c", "a"]


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
def test_a_suggested_damping_is_near_the_least_that_works(mode):
    options = {"damping_mode": mode, "curvature": "kfac"}
    dump = DATA / "kronfluence/factors_bf16"
    found = [f for f in k.check(dump, damping=1e-12, **options).findings if f.damping]
    assert len(found) >= 3
    for f in found:
        assert ("not-invertible", f.name) not in errors(dump, damping=f.damping, **options)
        assert "swamps" in f.message
    for f in found[:3]:
        assert ("not-invertible", f.name) in errors(dump, damping=f.damping / 4, **options)


def test_a_vocabulary_head_is_named():
    result = k.check({"G": np.broadcast_to(np.float32(1), (50_257, 50_257))}, ignore="zero")
    assert "vocabulary head" in result.errors[0]
    assert k.check(with_spectrum([1, 2])).passed
