"""What `fit-update` says of an update that no mode made."""

import re

import numpy as np
import pytest

import kfac_cli as k
from tests.commands.fit.planted import Layer, as_bfloat16, fit, near, random_layer, update_of
from tests.support import DATA, gram, noise, save

SQUARE = Layer(*map(np.float32, random_layer(0, 8, 8)))
OBLONG = Layer(*map(np.float32, random_layer(1, 7, 10)))


def right(layer):
    return update_of(layer, "factor", 0.05)


def inverse(factor):
    return np.linalg.inv(factor + np.float32(0.05) * np.eye(len(factor), dtype="f4"))


def in_eigenbasis(layer):
    return np.linalg.eigh(layer.g)[1].T @ right(layer) @ -np.linalg.eigh(layer.a)[1]


def in_other_order(layer):
    flat = np.kron(inverse(layer.a), inverse(layer.g)) @ layer.grad.ravel()
    return flat.reshape(layer.grad.shape)


def changed(layer, where, values):
    update = right(layer)
    update[where] = values[where]
    return update


SLIPS = {
    "G was not applied": (OBLONG, lambda x: x.grad @ inverse(x.a)),
    "A was not applied": (OBLONG, lambda x: inverse(x.g) @ x.grad),
    "A and G are swapped": (SQUARE, lambda x: inverse(x.a) @ x.grad @ inverse(x.g)),
    "in transposed order": (SQUARE, lambda x: right(x).T),
    "entries are in transposed": (OBLONG, lambda x: right(x).T.reshape(7, 10)),
    "gradient was transposed": (SQUARE, lambda x: right(x._replace(grad=x.grad.T))),
    "A (x) G was applied": (OBLONG, in_other_order),
    "left in the eigenbasis": (OBLONG, in_eigenbasis),
    "in the eigenbasis": (OBLONG, lambda x: in_eigenbasis(x)[::-1, ::-1]),
    "1 of 10 columns is the gradient's own (9)": (OBLONG, lambda x: changed(x, (..., 9), x.grad)),
    "2 of 7 rows are the gradient's own times -0.5 (1, 4)": (
        OBLONG,
        lambda x: changed(x, [1, 4], x.grad) / -2,
    ),
    "1 of 7 rows is zero": (OBLONG, lambda x: changed(x, 2, 0 * x.grad)),
    "2 of 10 columns are off (3 to 4)": (OBLONG, lambda x: changed(x, (..., [3, 4]), 2 * right(x))),
    "1 of 7 rows is off (5)": (OBLONG, lambda x: changed(x, 5, noise(7, 10))),
}


@pytest.mark.parametrize("words", SLIPS)
def test_a_slip_is_named(words):
    layer, slip = SLIPS[words]
    result = k.fit_update(layer.grad, slip(layer), layer.a, layer.g)
    assert not result.passed
    assert result.rows[0]["mode"] is None
    assert words in result.rows[0]["cause"]


def test_eigenvectors_in_rows():
    grad, a, g = random_layer(2)
    (of_a, qa), (of_g, qg) = np.linalg.eigh(a), np.linalg.eigh(g)
    lam = np.outer(of_g, of_a) * np.exp(noise(7, 10))
    update = qg @ (qg.T @ grad @ qa.T / (lam + 0.1)) @ qa
    layer = {"fc": {"A": a, "G": g, "QA": qa, "QG": qg, "corrected_eigenvalues": lam}}
    cause = k.fit_update(grad, update, layer).rows[0]["cause"]
    assert "eigenvectors of A were used transposed" in cause
    assert "mode ekfac, with damping 0.1" in cause


def test_lines_are_named_as_a_transposed_weight_has_them():
    update = changed(OBLONG, (..., 9), OBLONG.grad)
    row = fit(OBLONG._replace(grad=OBLONG.grad.T), update.T, transpose=True)
    assert row["cause"].startswith("1 of 10 rows")


def test_columns_that_a_layer_hardly_changes_are_not_called_the_gradient_s():
    layer = random_layer(161510, 3, 40, samples=1)
    other = random_layer(161511, 3, 40, samples=1)._replace(grad=layer.grad)
    update = as_bfloat16(update_of(other, "exact", 1e-4))
    row = fit(Layer(*map(as_bfloat16, layer)), update, precision="bfloat16")
    assert (row["mode"], row["cause"]) == (None, None)


def test_only_the_bias_was_preconditioned(kfac):
    case = DATA / "cases/raw_gradient_kept"
    kfac("factors --bias --ekfac -o f.npz", case / "input.npy", case / "grad_output.npy")
    bad = kfac("fit-update --json", case / "grad.npy", case / "bad.npy", "f.npz")
    assert (bad.code, bad.row["mode"]) == (1, None)
    assert "10 of 11 columns are the gradient's own" in bad.row["cause"]
    good = kfac("fit-update --json", case / "grad.npy", case / "good.npy", "f.npz")
    assert (good.code, good.row["mode"], good.row["damping"]) == near((0, "ekfac", 0.1), rel=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 2), (2, 3), (6, 9)])
def test_no_unrelated_update_fits(shape, precision):
    layer = random_layer(sum(shape), *shape, samples=5)
    # The hardest have the signs and the sizes of a right update, or are of rank one as it is.
    alike = right(layer) * np.exp(noise(*shape, seed=1) / 2)
    outer = np.outer(noise(shape[0]), noise(shape[1], seed=2))
    pairs = [
        (layer.grad, noise(*shape)),
        (layer.grad, alike),
        (outer, right(layer._replace(grad=outer)) * np.exp(noise(shape[1], seed=3) / 2)),
    ]
    for grad, update in pairs:
        arrays = map(as_bfloat16, (grad, update, layer.a, layer.g))
        assert k.fit_update(*arrays, precision=precision).rows[0]["mode"] is None


def test_a_difference_above_the_rounding_does_not_fit():
    update = right(OBLONG) * np.float32(1 + 1e-3 * noise(7, 10))
    result = k.fit_update(OBLONG.grad, update, OBLONG.a, OBLONG.g)
    assert (result.rows[0]["mode"], result.rows[0]["cause"]) == (None, None)
    assert 3e-4 < result.rows[0]["residual"] < 3e-3
    assert "precision" in str(result)


@pytest.mark.parametrize("shape", [(5, 2), (2, 4), (2, 6), (9, 9)])
def test_a_misfit_gets_the_message_of_precondition(kfac, shape):
    save(odd=noise(*shape), grad=noise(2, 5), A=gram(5), G=gram(2))
    expected = kfac("precondition odd.npy A.npy G.npy").err
    for arrays in ("odd.npy grad.npy", "grad.npy odd.npy"):
        result = kfac(f"fit-update {arrays} A.npy G.npy")
        assert (result.code, result.err) == (2, expected)


def test_zeros_and_nan():
    zero = 0 * OBLONG.grad
    assert fit(OBLONG, zero)["cause"] == "The update is zero."
    assert fit(OBLONG._replace(a=0 * OBLONG.a, g=0 * OBLONG.g), OBLONG.grad)["mode"] == "none"
    with pytest.raises(k.InvalidParameterError, match="is zero"):
        fit(OBLONG._replace(grad=zero), OBLONG.grad)
    with pytest.raises(k.InvalidParameterError, match="non-finite"):
        fit(OBLONG, zero + np.nan)


def hiding_damping(result, mode):
    return float(re.search(rf"Rounding may hide .*?([-+.e\d]+) in mode {mode}", str(result))[1])


@pytest.mark.parametrize(
    ("sizes", "mode", "damping"),
    [((39, 33, 35, 8, 24), "factor", 5e-4), ((62, 24, 11, 8, 8), "exact", 1.3e-4)],
)
def test_a_right_update_that_rounding_hides_is_told_so(sizes, mode, damping):
    layer = random_layer(*sizes)
    update = update_of(layer, mode, damping, exponent=-0.25)
    arrays = map(as_bfloat16, (layer.grad, update, layer.a, layer.g))
    result = k.fit_update(*arrays, precision="bfloat16")
    assert result.rows[0]["mode"] is None
    assert hiding_damping(result, mode) > damping
    assert "coarser" not in str(result)


def test_rounding_is_no_excuse_at_a_damping_that_covers_it():
    singular = Layer(*map(np.float32, random_layer(3, samples=4)))
    decayed = singular._replace(grad=singular.grad + np.float32(0.1 * noise(7, 10)))
    result = k.fit_update(singular.grad, right(decayed), singular.a, singular.g)
    assert hiding_damping(result, "factor") < 0.05 / 10
    assert "weight decay" in str(result)
    full_rank = k.fit_update(OBLONG.grad, right(decayed), OBLONG.a, OBLONG.g)
    assert "Rounding may hide" not in str(full_rank)
