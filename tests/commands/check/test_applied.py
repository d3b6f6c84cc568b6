"""What a library applies: EK-FAC, recorded and relative dampings, and the model's names."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import load_file

import kfac_cli as k
from tests.support import DATA, dense_layer, gram, load_h5, noise, relative, save_h5, with_spectrum

HEALTHY = DATA / "ekfac/kronfluence_healthy"
RECORDED = json.loads((DATA / "checkpoints/expected.json").read_text())
EKFAC, KFAC = [245.16, 192.42, 106.81], [62.75, 196.8, 122.9]


def conditions(result):
    return list({row["layer"]: row["condition"] for row in result.rows}.values())


@pytest.mark.parametrize(
    ("options", "expected"), [({}, EKFAC), ({"curvature": "kfac"}, KFAC)], ids=["default", "kfac"]
)
def test_every_gate_judges_what_is_applied(options, expected):
    options |= {"damping": 1e-3, "max_condition": 200}
    for result in (k.check(HEALTHY, **options), k.condition(HEALTHY, layers=True, **options)):
        assert conditions(result) == pytest.approx(expected, rel=1e-3)
        assert result.passed == (expected is KFAC)


@pytest.mark.parametrize("mode", ["factor", "pi"])
def test_a_damping_that_is_shared_out_asks_for_the_two_factors(mode):
    options = {"damping": 1e-3, "damping_mode": mode, "layers": True}
    assert k.condition(HEALTHY, **options).rows == (
        k.condition(HEALTHY, curvature="kfac", **options).rows
    )


def test_spectrum_and_precondition_take_what_is_applied(kfac):
    assert kfac("spectrum --layers --json", HEALTHY).json["parameters"]["curvature"] == "ekfac"
    name = k.condition(HEALTHY, layers=True).rows[0]["name"]
    qa, qg, sums, count = (
        load_file(HEALTHY / f"{file}.safetensors")[name].astype(float)
        for file in (
            "activation_eigenvectors",
            "gradient_eigenvectors",
            "lambda_matrix",
            "num_lambda_processed",
        )
    )
    np.save("grad.npy", grad := noise(*sums.shape))
    assert kfac("precondition --damping 1e-3 -o out.npy grad.npy", f"{HEALTHY}:{name}").code == 0
    expected = qg @ ((qg.T @ grad @ qa) / (sums / count + 1e-3)) @ qa.T
    assert relative(np.load("out.npy"), expected) < 1e-10


@pytest.mark.parametrize("command", ["condition --max-condition 1e9", "spectrum"])
@pytest.mark.parametrize("flag", ["--damping-mode exact", "--damping-mode pi", "--curvature ekfac"])
def test_what_only_a_layer_has_is_never_dropped(kfac, command, flag):
    assert kfac(f"{command} --damping 1e-3 {flag}", HEALTHY).refused(flag, "--layers")
    assert kfac(f"{command} --damping 1e-3 {flag} --layers", HEALTHY).code == 0


def test_a_mode_that_corrected_eigenvalues_cannot_have_is_never_dropped(kfac):
    line = "condition --layers --damping 1e-3 --damping-mode pi"
    assert kfac(line, DATA / "curvlinops/ekfac.pt").refused("cannot go")


@pytest.mark.parametrize("lone", [np.diag([1.0, np.nan]), np.diag([1.0, 1e-6])])
def test_a_factor_with_no_partner_does_not_slip_past_the_gate_on_layers(kfac, lone):
    save_h5("f.h5", {"fc/A": np.eye(2), "fc/G": np.eye(2), "head/A": lone})
    result = kfac("condition f.h5 --layers --max-condition 100 --json")
    assert (result.code, [name for _, name in result.findings]) == (1, ["head/A"])


def test_a_curvature_that_is_not_there_is_trouble(kfac):
    assert kfac("check --curvature ekfac", DATA / "laplace/state_dict.bin").refused("no corrected")
    assert kfac("check --curvature kfac", DATA / "curvlinops/ekfac.pt").refused("no covariances")
    assert kfac("check --curvature ekfac --damping-mode pi", HEALTHY).refused("cannot go")


def test_a_folder_with_no_covariances(kfac):
    shutil.copytree(HEALTHY, "d", ignore=shutil.ignore_patterns("*covariance*"))
    assert conditions(k.check("d", damping=1e-3)) == pytest.approx(EKFAC, rel=1e-3)
    assert [row["size"] for row in k.spectrum("d", layers=True).rows] == [112, 444, 144]
    Path("d/num_lambda_processed.safetensors").unlink()
    assert kfac("check d --relative-damping 0.1").code == 0
    assert kfac("check d --damping 1e-3").refused("scale")


@pytest.mark.parametrize("source", [name for name in RECORDED if name.startswith("damping")])
def test_recorded_dampings(source):
    found = {row["condition"] for row in k.check(DATA / "checkpoints" / source).rows}
    assert sorted(found) == pytest.approx(RECORDED[source]["layer_conditions"], rel=1e-5)


@pytest.mark.parametrize("case", ["sequence_linear", "conv2d"])
@pytest.mark.parametrize("answer", ["preconditioned", "kronfluence_preconditioned_heuristic"])
def test_precondition_matches_the_libraries(kfac, case, answer):
    with h5py.File(DATA / "oracles/ekfac.h5") as file:
        expected, damping = file[case][answer][()], file[case].attrs["damping"]
    flag = "--relative-damping 0.1" if "heuristic" in answer else f"--damping {damping}"
    layer = f"{DATA}/oracles/ekfac.h5:{case}"
    kfac(f"precondition --curvature ekfac {flag} -o u.npy", f"{layer}/gradient", layer)
    assert relative(np.load("u.npy"), expected) < 1e-10


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
def test_relative_damping(kfac, mode):
    a, g, gradient = 7 * gram(4), gram(3, seed=1) / 50, noise(3, 4)
    dense = dense_layer(a, g, 0.1 * np.kron(g, a).diagonal().mean(), mode)
    if mode == "factor":
        dense = np.kron(*(m + 0.1 * m.diagonal().mean() * np.eye(len(m)) for m in (g, a)))
    options = {"relative_damping": 0.1, "damping_mode": mode}
    (row,) = k.condition({"A": a, "G": g}, layers=True, **options).rows
    assert row["condition"] == pytest.approx(np.linalg.cond(dense))
    (row,) = k.spectrum({"A": a, "G": g}, layers=True, **options).rows
    assert row["logdet"] == pytest.approx(np.linalg.slogdet(dense)[1])
    assert k.precondition(gradient, a, g, **options).ravel() == pytest.approx(
        np.linalg.solve(dense, gradient.ravel())
    )
    save_h5("f.h5", {"A": a, "G": g})
    assert kfac("check f.h5 --damping 1 --relative-damping 1").refused("not both")
    if mode != "exact":
        kfac(f"regularize f.h5 --relative-damping 0.1 --damping-mode {mode} -o r.h5")
        assert np.kron(load_h5("r.h5")["G"], load_h5("r.h5")["A"]) == pytest.approx(dense)


def test_bergson_says_that_its_damping_is_relative(kfac):
    assert "--relative-damping 0.1" in kfac("check --damping 1", DATA / "bergson/ekfac_2ranks").err


def test_regularize_leaves_derived_arrays_alone(kfac):
    held = {
        "fc/A": gram(3),
        "fc/G": gram(3),
        "fc/QA": np.eye(3),
        "fc/corrected_eigenvalues": gram(3),
    }
    save_h5("f.h5", held)
    assert "out of date" in kfac("regularize f.h5 --damping 1 -o r.h5").err
    assert [n for n, x in load_h5("r.h5").items() if (x != held[n]).any()] == ["fc/A", "fc/G"]
    assert kfac("regularize f.h5:fc/QA --damping 1").refused("derived")
    assert kfac("regularize --damping 1", DATA / "optimisers/pytorch_optimizer_kron.pt").code == 2


def test_a_derived_array_keeps_its_stored_name_and_values():
    stored, divided = (
        k.inspect(f"{HEALTHY}:{name}").rows[0]
        for name in ("lambda_matrix/f1", "f1/corrected_eigenvalues")
    )
    assert stored["max"] == pytest.approx(256 * divided["max"])


def test_bases_are_compared_by_what_they_do():
    a, g = with_spectrum([1, 1, 2, 5]), gram(3)
    qa, qg, lam = np.linalg.eigh(a)[1], np.linalg.eigh(g)[1], np.outer([1, 2, 3], [1.0, 1, 2, 5])
    theirs = {"A": a, "G": g, "QA": qa, "QG": qg, "corrected_eigenvalues": lam}
    mixed = qa @ np.block(
        [[np.array([[0.6, 0.8], [-0.8, 0.6]]), np.zeros((2, 2))], [np.zeros((2, 2)), -np.eye(2)]]
    )

    def failing(**changes):
        return [
            row["name"] for row in k.compare(theirs | changes, theirs, only_differences=True).rows
        ]

    assert failing(QA=mixed, QG=-qg[:, ::-1], corrected_eigenvalues=lam[::-1]) == []
    assert failing(QG=qg[:, ::-1]) == ["corrected_eigenvalues"]
    assert failing(QA=qa.T) == ["QA"]
    assert k.compare({"A": a, "G": g}, theirs).rows[-1]["status"] == "missing"


def test_comparing_libraries_derived_arrays():
    pair = (DATA / f"ekfac/curvlinops_ekfac_{name}.pt" for name in ("QA_transposed", "healthy"))
    rows = k.compare(*pair, only_differences=True).rows
    assert [(row["name"], row["hint"]) for row in rows] == [("f1/QA", "transposed")]
    result = k.compare(k.load(HEALTHY), HEALTHY)
    assert result.passed
    assert "f1/QA" in {x["name"] for x in result.skipped}


MODEL = {"a.weight": (4, 3), "a.bias": (4,), "b.weight": (4, 4), "b.bias": (4,)}
MODEL |= {"c.weight": (4, 4), "c.bias": (4,), "n.running_mean": (4,)}


@pytest.mark.parametrize(
    ("groups", "unsure"),
    [
        (["a.weight a.bias b.weight b.bias c.weight c.bias"], ""),
        (["a.weight b.weight c.weight", "a.bias b.bias c.bias"], ""),
        (["c.weight", "a.weight b.weight"], "b.weight c.weight"),
        (["a.weight c.weight"], "c.weight"),
        (["b.weight a.weight"], "b.weight"),
    ],
)
def test_names_come_from_the_model_only_beyond_doubt(groups, unsure):
    names = " ".join(groups).split()
    optimiser = {
        "state": {i: {"GG": [gram(4)], "exp_avg": np.ones(MODEL[n])} for i, n in enumerate(names)},
        "param_groups": [{"params": [names.index(n) for n in group.split()]} for group in groups],
    }
    model = {name: np.ones(shape) for name, shape in MODEL.items()}
    rows = k.condition({"model": model, "ema": dict(model), "optimizer": optimiser}).rows
    assert [row["layer"] for row in rows] == [None if n in unsure else n for n in names]


def test_names_from_a_file(kfac):
    source = DATA / "optimisers/soap_q_transposed.pt"
    Path("names").write_text("\ufeff" + "\r\n".join("uvwxyz") + "\n\n")
    assert "w (state/2/Q/0)" in kfac("check --names names", source).out
    assert kfac("check --names names --exclude w", source).code == 0
    assert kfac("check --names names --exclude *w", source).code == 1
    Path("names").write_text("u\nv")
    assert kfac("check --names names", source).refused("2 names", "6 parameters")
