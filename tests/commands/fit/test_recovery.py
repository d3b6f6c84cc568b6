"""`fit-update` finds what libraries applied, and what was planted."""

import h5py
import numpy as np
import pytest

import kfac_cli as k
from tests.commands.fit.planted import (
    Layer,
    as_bfloat16,
    fit,
    near,
    random_layer,
    shifts,
    update_of,
)
from tests.support import DATA, dense_layer, gram, load_h5, noise, save

MODES = ["factor", "pi", "exact"]


def found(row):
    return row["mode"], row["exponent"], row["scale"], row["damping"]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("mode", MODES)
def test_curvlinops_updates(kfac, mode, dtype):
    names = {"v": "grad", "u": f"precond_{mode}_damping1e-3", "a": "A", "g": "G"}
    folder = DATA / "curvlinops/preconditioned"
    stored = {key: np.load(folder / f"conv2_{name}.npy") for key, name in names.items()}
    save(**{key: values.astype(dtype) for key, values in stored.items()})
    # The library worked in float32, which a widened file does not show.
    option = "--precision float32" if dtype == "float64" else ""
    result = kfac(f"fit-update v.npy u.npy a.npy g.npy --json {option}")
    assert result.code == 0
    assert found(result.row) == near((mode, -1, 1, 1e-3), rel=1e-3)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("case", ["sequence_linear", "conv2d"])
@pytest.mark.parametrize(
    "key",
    [
        "preconditioned",
        "kronfluence_preconditioned",
        "kronfluence_preconditioned_heuristic",
        "preconditioned_kfac",
    ],
)
def test_ekfac_oracles(case, key, dtype):
    with h5py.File(DATA / "oracles/ekfac.h5") as file:
        damping = file[case].attrs["damping"]
    stored = load_h5(DATA / "oracles/ekfac.h5")
    names = "A", "G", "QA", "QG", "corrected_eigenvalues", "gradient", key
    *layer, grad, update = (stored[f"{case}/{name}"].astype(dtype) for name in names)
    if key.endswith("heuristic"):
        damping = 0.1 * layer[-1].mean()
    result = k.fit_update(grad, update, {"fc": dict(zip(names, layer, strict=False))})
    mode = "exact" if key == "preconditioned_kfac" else "ekfac"
    assert result.passed
    assert found(result.rows[0]) == near((mode, -1, 1, damping), rel=1e-4)


def test_ekfac_in_bases_that_the_implementation_found_itself():
    x, y = noise(50, 40), noise(50, 30, seed=1)
    grad = noise(30, 40, seed=2)

    def ekfac(rounding):
        a, g = x.T @ x / 50, y.T @ y / 50
        qa, qg = (np.linalg.eigh(m + rounding * gram(len(m)))[1] for m in (a, g))
        lam = ((y @ qg) ** 2).T @ (x @ qa) ** 2 / 50
        return {"A": a, "G": g, "QA": qa, "QG": qg, "corrected_eigenvalues": lam}

    *_, qa, qg, lam = ekfac(1e-6).values()
    update = qg @ (qg.T @ grad @ qa / (lam + 0.01)) @ qa.T
    (row,) = k.fit_update(grad, update, {"fc": ekfac(0)}, precision="float32").rows
    assert found(row) == near(("ekfac", -1, 1, 0.01), rel=1e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("exponent", "samples"), [(-1, 60), (-0.5, 4), (-0.25, 60), (-0.7, 4)])
@pytest.mark.parametrize("mode", [*MODES, "separate"])
def test_what_was_planted(mode, exponent, samples, dtype):
    layer = Layer(*map(dtype, random_layer(samples, samples=samples)))
    row = fit(layer, update_of(layer, mode, 0.02, exponent, scale=-0.1))
    damping = None if mode == "separate" else 0.02
    assert found(row) == near((mode, exponent, -0.1, damping), rel=1e-3)
    on_factors = (None, None) if mode == "exact" else shifts(layer, mode, 0.02)[:2]
    assert (row["damping_a"], row["damping_g"]) == near(on_factors, rel=1e-3)
    assert row["cause"] is None


@pytest.mark.parametrize("mode", MODES)
def test_bfloat16(mode):
    layer = random_layer(1, 24, 32, samples=200, span=4)
    update = as_bfloat16(update_of(layer, mode, 0.1))
    row = fit(Layer(*map(as_bfloat16, layer)), update, precision="bfloat16")
    assert found(row) == near((mode, -1, 1, 0.1), rel=0.05)


def test_a_layer_that_is_wider_than_the_sample_is_verified_on_all_of_it():
    layer = random_layer(2, 90, 130, samples=300)
    update = update_of(layer, "pi", 1e-3)
    assert found(fit(layer, update)) == near(("pi", -1, 1, 1e-3))
    qa, qg = np.linalg.eigh(layer.a)[1], np.linalg.eigh(layer.g)[1]
    assert fit(layer, update + 1e-3 * np.outer(qg[:, 44], qa[:, 64]))["mode"] is None


@pytest.mark.parametrize("mode", MODES)
def test_no_damping_is_the_simplest_mode(mode):
    layer = random_layer(3)
    assert found(fit(layer, update_of(layer, mode, 0))) == near(("factor", -1, 1, 0))


def test_a_damping_below_the_rounding_is_not_told():
    layer = random_layer(3, span=1)
    update = as_bfloat16(update_of(layer, "exact", 1e-4))
    row = fit(Layer(*map(as_bfloat16, layer)), update, precision="bfloat16")
    assert found(row) == near(("factor", -1, 1, None), rel=0.02)


def test_a_swamping_damping_hides_the_exponent_and_then_the_layer():
    layer = Layer(*map(np.float32, random_layer(4)))
    assert found(fit(layer, update_of(layer, "exact", 1e3))) == ("exact", None, None, None)
    result = k.fit_update(layer.grad, update_of(layer, "exact", 1e9), layer.a, layer.g)
    assert found(result.rows[0]) == near(("none", None, 1e-9, None), rel=1e-5)
    assert not result.passed


def test_a_positive_exponent_fails():
    layer = random_layer(5)
    result = k.fit_update(layer.grad, layer.g @ layer.grad @ layer.a, layer.a, layer.g)
    assert found(result.rows[0]) == near(("factor", 1, 1, 0))
    assert not result.passed


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_grouped_convolution(mode, transpose):
    a = np.stack([(n + 1) * gram(8, seed=n) for n in range(3)])
    g = np.stack([gram(3, seed=n + 9) for n in range(3)])
    grad = noise(3, 3, 2, 2, 2)
    parts = zip(a, g, grad.reshape(3, -1), strict=True)
    update = np.array([np.linalg.solve(dense_layer(x, y, 0.04, mode), v) for x, y, v in parts])
    pair = [x.reshape(grad.shape) for x in (grad, update)]
    pair = [
        x.swapaxes(1, 2).reshape(6, 3, 2, 2) if transpose else x.reshape(9, 2, 2, 2) for x in pair
    ]
    (row,) = k.fit_update(*pair, a, g, transpose=transpose).rows
    assert found(row) == near((mode, -1, 1, 0.04))
    assert (row["damping_a"] is not None) == (mode == "factor")


@pytest.mark.parametrize("mode", ["pi", "exact"])
def test_a_damping_relative_to_each_group(mode):
    a = np.stack([(n + 1) * gram(9, seed=n) for n in range(4)])
    g = np.stack([gram(2, seed=n + 9) for n in range(4)])
    grad = noise(8, 9)
    update = k.precondition(grad, a, g, relative_damping=0.1, damping_mode=mode)
    (row,) = k.fit_update(grad, update, a, g).rows
    assert (row["mode"], row["damping"], row["relative_damping"]) == near((mode, None, 0.1))


def test_an_embedding_with_unused_rows():
    counts = np.arange(300) % 7 * (np.arange(300) % 5 == 0) / 100
    grad = noise(300, 6) * (counts > 0)[:, None]
    update = grad / (counts + 0.01)[:, None] @ np.linalg.inv(gram(6) + 0.01 * np.eye(6))
    (row,) = k.fit_update(grad, update, counts, gram(6), transpose=True).rows
    assert found(row) == near(("factor", -1, 1, 0.01))


@pytest.mark.parametrize("size", [1e100, 1e-100])
def test_sizes_far_from_one(size):
    layer = random_layer(6)
    large = Layer(*(size * values for values in layer))
    row = fit(large, update_of(layer, "factor", 0.1) / size)
    assert (row["mode"], row["scale"], row["damping"] / size) == near(("factor", 1, 0.1))


@pytest.mark.parametrize(
    ("shape", "formula", "side"),
    [
        ((4, 6), "oi,ij->oj", "a"),
        ((6, 6), "oi,ij->oj", "a"),
        ((6, 4), "oi,oj->ji", "g"),
        ((6,), "i,ij->j", "a"),
        ((4, 3, 2), "oi,ij->oj", "a"),
    ],
)
def test_one_matrix_stands_for_the_layer(kfac, shape, formula, side):
    h, grad = gram(6), noise(*shape)
    flat = grad.reshape(4, 6) if grad.ndim == 3 else grad
    expected = np.einsum(formula, flat, np.linalg.inv(h + 0.3 * np.eye(6))).reshape(shape)
    save(h=h, grad=grad, expected=expected)
    applied = kfac("precondition grad.npy h.npy --damping 0.3 -o u.npy --json").row
    assert np.load("u.npy") == pytest.approx(expected)
    assert k.precondition(grad, h, damping=0.3) == pytest.approx(expected)
    row = kfac("fit-update grad.npy expected.npy h.npy --json").row
    assert found(row) == near(("factor", -1, 1, 0.3))
    dampings = {"damping_a": None, "damping_g": None, f"damping_{side}": 0.3}
    for each in (row, applied):
        assert {key: each[key] for key in dampings} == pytest.approx(dampings)


def test_what_one_matrix_refuses(kfac):
    save(h=gram(6), grad=noise(4, 6), short=noise(4, 5), singular=gram(6, samples=3))
    assert kfac("precondition grad.npy h.npy --damping-mode pi").refused("is one matrix")
    assert kfac("precondition grad.npy h.npy --curvature ekfac").refused("is one matrix")
    assert kfac("precondition short.npy h.npy").refused("bias column")
    assert kfac("precondition grad.npy singular.npy").refused("works")


@pytest.mark.parametrize(("mode", "damping"), [("exact", 17300.0), ("factor", 38300.0)])
def test_float64_tells_an_unusual_exponent_under_a_swamping_damping(mode, damping):
    layer = random_layer(23, 8, 20, samples=8, span=62)
    row = fit(layer, update_of(layer, mode, damping, exponent=-0.7))
    assert found(row) == near((mode, -0.7, 1, damping), rel=1e-2)


def test_a_simpler_mode_does_not_hide_that_another_fits():
    layer = random_layer(60, 32, 33, samples=60, span=2)
    update = update_of(layer, "separate", 0.014, exponent=-0.25)
    exact = k.fit_update(layer.grad, update, layer.a, layer.g)
    assert exact.rows[0]["mode"] == "separate"
    assert "fits too" not in str(exact)
    assert "smaller fault" not in str(exact)
    rounded = k.fit_update(
        *map(as_bfloat16, (layer.grad, update, *layer[1:])), precision="bfloat16"
    )
    assert rounded.rows[0]["mode"] == "factor"
    assert "separate fits too" in str(rounded)
    assert "a smaller fault may not show" in str(rounded)
