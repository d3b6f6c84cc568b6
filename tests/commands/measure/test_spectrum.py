from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import dense_layer, gram, load_h5, noise, save, save_h5


def test_summary_worked_by_hand(kfac):
    save(m=np.diag([4.0, 2, 0, -1]))
    row = kfac("spectrum m.npy --damping 2 -o values.npy --json").row
    assert (row["rank"], row["negative"], row["effective_rank"], row["below_damping"]) == (
        2,
        1,
        1.25,
        0.5,
    )
    assert row["logdet"] == pytest.approx(np.log(6 * 4 * 2 * 1))
    assert_allclose(np.load("values.npy"), [-1, 0, 2, 4])
    row = kfac("spectrum m.npy --json").row
    assert row["logdet"] is row["below_damping"] is None


def test_a_float32_outer_product_has_rank_one(kfac):
    v = noise(300, dtype=np.float32)
    save(m=np.outer(v, v))
    row = kfac("spectrum m.npy --json").row
    assert (row["rank"], row["negative"]) == (1, 0)


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
def test_layers_match_the_dense_product(kfac, mode):
    a, g = gram(5, 3), gram(4, seed=1)
    save_h5("f.h5", {"fc/A": a, "fc/G": g})
    row = kfac(f"spectrum f.h5 --layers --damping 0.3 --damping-mode {mode} -o e.h5 --json").row
    values = np.linalg.eigvalsh(np.kron(g, a))
    assert (row["size"], row["rank"], row["below_damping"]) == (20, 12, (values < 0.3).mean())
    assert row["effective_rank"] == pytest.approx(values.sum() / values[-1])
    assert row["logdet"] == pytest.approx(np.linalg.slogdet(dense_layer(a, g, 0.3, mode))[1])
    assert_allclose(load_h5("e.h5")["fc"], values, atol=1e-12)


def test_arrays_with_no_eigenvalues_are_reported(kfac):
    save_h5("f.h5", {"bad": np.diag([1, np.nan]), "w": noise(3, 3), "zero": np.zeros((2, 2))})
    result = kfac("spectrum f.h5 --json")
    assert (result.code, [row["rank"] for row in result.rows]) == (0, [None, 3, 0])
    assert kfac("spectrum f.h5 -o e.h5").refused("bad, w")


@pytest.mark.parametrize("factors", [3, 20])
def test_plots_keep_names_as_text(kfac, factors):
    arrays = {f"$x^{i}$": gram(6, 4, i) for i in range(factors)}
    save_h5("f.h5", arrays | {"zero": np.zeros((2, 2))})
    assert "histogram" in kfac("spectrum f.h5 --damping 0.01 --plot p.svg").out
    picture = Path("p.svg").read_text()
    assert all(word in picture for word in [*arrays, "noise floor", "damping 0.01"])
    assert kfac("spectrum f.h5 --plot p.svg").refused("--force")
    assert kfac("spectrum f.h5 --plot p.gif").refused(".png")


@pytest.mark.parametrize(("name", "magic"), [("p.png", b"\x89PNG"), ("p.pdf", b"%PDF")])
def test_plot_formats(kfac, name, magic):
    save(m=np.zeros((2, 2)))
    assert kfac("spectrum m.npy --plot", name).code == 0
    assert Path(name).read_bytes().startswith(magic)
