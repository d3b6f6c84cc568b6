import re

import numpy as np
import pytest

import kfac_cli as k
from tests.support import DATA, dense_layer, gram, noise, relative, save, save_h5

MODES = ["factor", "pi", "exact"]


@pytest.mark.parametrize("mode", MODES)
def test_matches_curvlinops(kfac, mode):
    folder = DATA / "curvlinops/preconditioned"
    sources = [folder / f"conv2_{name}.npy" for name in ("grad", "A", "G")]
    kfac(f"precondition --damping 1e-3 --damping-mode {mode} -o u.npy", *sources)
    assert (
        relative(np.load("u.npy"), np.load(folder / f"conv2_precond_{mode}_damping1e-3.npy")) < 2e-4
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("groups", [1, 3])
def test_matches_a_dense_solve(kfac, mode, groups):
    a = np.stack([(k + 1) * gram(8, seed=k) for k in range(groups)])
    g = np.stack([gram(2, seed=k + 9) for k in range(groups)])
    gradient = noise(2 * groups, 2, 2, 2)
    save_h5("f.h5", {"c/A": a.squeeze(), "c/G": g.squeeze(), "c/other": gradient})
    save(grad=gradient)
    row = kfac(
        f"precondition grad.npy f.h5:c --damping 0.04 --damping-mode {mode} -o u.npy --json"
    ).row
    parts = zip(a, g, gradient.reshape(groups, -1), strict=True)
    expected = np.array([np.linalg.solve(dense_layer(x, y, 0.04, mode), v) for x, y, v in parts])
    assert relative(np.load("u.npy"), expected.reshape(gradient.shape)) < 1e-9
    norms = np.linalg.norm(expected) * np.linalg.norm(gradient)
    assert row["cosine"] == pytest.approx(expected.ravel() @ gradient.ravel() / norms)
    if mode == "exact" or (mode == "pi" and groups > 1):
        assert row["damping_a"] is row["damping_g"] is None
    else:
        assert row["damping_a"] * row["damping_g"] == pytest.approx(
            0.04 if mode == "pi" else 0.0016
        )


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((5, 2), "transposed"),
        ((2, 4), "A has a bias column"),
        ((2, 6), "that A lacks"),
        ((9, 9), "same layer"),
    ],
)
def test_a_misfit_gets_its_cause(kfac, shape, cause):
    save(grad=noise(*shape), A=gram(5), G=gram(2))
    assert kfac("precondition grad.npy A.npy G.npy").refused(cause)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("a", "damping"),
    [(np.diag([1.0, -0.1]), 1e-9), (np.diag(np.float32([1, 1e-8])), 0), (np.zeros((2, 2)), 0)],
)
def test_the_suggested_damping_works(kfac, a, damping, mode):
    save(grad=noise(3, 2), A=a, G=50 * gram(3))
    line = f"precondition grad.npy A.npy G.npy --damping-mode {mode} --damping"
    result = kfac(line, damping)
    assert result.refused("A.npy")
    assert kfac(line, re.search(r"--damping (\S+) works", result.err)[1]).code == 0


def test_a_dump_gives_its_mode_but_not_its_damping(kfac):
    dump = DATA / "kfac-pytorch/checkpoint_step20.pth.tar"
    save(grad=noise(6, 10))
    parameters = kfac("precondition grad.npy --json", f"{dump}:conv1").json["parameters"]
    assert parameters == {"damping": 0, "damping_mode": "exact"}
    assert kfac("precondition grad.npy", dump).refused("4 layers")


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_factors_whose_product_is_out_of_range(size, mode):
    a, g, grad = gram(4), gram(3, seed=1), noise(3, 4)
    update = k.precondition(grad * size, a * size, g * size, damping_mode=mode)
    assert relative(update * size, np.linalg.solve(g, grad) @ np.linalg.inv(a)) < 1e-12


@pytest.mark.parametrize("mode", ["factor", "pi"])
def test_a_relative_damping_of_such_factors(mode):
    a, g, grad = gram(4), gram(3, seed=1), noise(3, 4)
    options = {"relative_damping": 0.1, "damping_mode": mode}
    update = k.precondition(grad * 1e200, a * 1e200, g * 1e200, **options)
    assert relative(update * 1e200, k.precondition(grad, a, g, **options)) < 1e-12


def test_a_damping_far_above_such_factors():
    grad = noise(3, 4)
    update = k.precondition(
        grad, gram(4) * 1e-200, gram(3) * 1e-200, damping=0.5, damping_mode="exact"
    )
    assert relative(update, grad / 0.5) < 1e-12


@pytest.mark.parametrize(
    ("size", "options", "words"),
    [
        (1e200, {}, "underflows"),
        (1e-200, {}, "overflows"),
        (1e200, {"relative_damping": 0.1, "damping_mode": "exact"}, "out of float64's range"),
    ],
)
def test_an_update_that_float64_cannot_hold_is_an_error(size, options, words):
    with pytest.raises(k.InvalidParameterError, match=words):
        k.precondition(noise(3, 4), gram(4) * size, gram(3) * size, **options)
