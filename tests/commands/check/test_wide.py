"""A wide root or basis gets the verdict that the whole test gives."""

import functools

import ml_dtypes
import numpy as np
import pytest

import kfac_cli as k
from kfac_cli.numerics.derived import bases, roots, wide_roots
from tests.support import gram

BETA, PERIOD, EPSILON = 0.9, 5, 1e-6
FRESH, LAGGING = 20, 23
# Each changes the eigenvalues of the root, which come with the factor's smallest first.
FAULTS = {
    "half zero": lambda x: np.r_[0 * x[: len(x) // 2], x[len(x) // 2 :]],
    "one zero": lambda x: np.r_[0, x[1:]],
    "one negative": lambda x: np.r_[x[:-1], -x[-1]],
    "small directions shrunk": lambda x: np.r_[x[:9] / 300, x[9:]],
    "one direction shrunk": lambda x: np.where(np.arange(len(x)) == len(x) - 30, x / 6, x),
    "scaled": lambda x: 0.8 * x,
    "squared": lambda x: x * x,
    "reversed": lambda x: x[::-1],
}


@functools.cache
def averages(width, steps):
    """The factor after `steps`, and the eigenpairs of the damped one at its last refresh."""
    rng = np.random.default_rng(width)
    mixing = np.linalg.qr(rng.standard_normal((width, width)))[0] / np.arange(1, width + 1) ** 0.7
    factor = np.zeros((width, width))
    for step in range(1, steps + 1):
        gradient = mixing @ rng.standard_normal((width, 40))
        factor = BETA * factor + (1 - BETA) * gradient @ gradient.T
        if step % PERIOD == 0:
            values, vectors = np.linalg.eigh(factor / (1 - BETA**step))
    return factor, values.clip(0) + EPSILON, vectors


def shampoo(steps, **held):
    """Distributed Shampoo's state for a weight with one wide axis, and one of width 1."""
    narrow = {"factor_matrices": [[1.0]], "factor_matrices_eigenvectors": [[1.0]]}
    held = {key: [matrix] for key, matrix in held.items()}
    for key in held.keys() & narrow.keys():
        held[key].append(np.float32(narrow[key]))
    group = {"params": [0], "betas": (0.9, BETA), "epsilon": EPSILON}
    group |= {"precondition_frequency": PERIOD, "start_preconditioning_step": PERIOD}
    return {"state": {0: {"step": steps, "block_0": {"shampoo": held}}}, "param_groups": [group]}


def with_root(width, steps, fault=lambda x: x, dtype=np.float32):
    factor, values, vectors = averages(width, steps)
    root = (vectors * fault(values**-0.25)) @ vectors.T
    return shampoo(
        steps, factor_matrices=factor.astype("f4"), inv_factor_matrices=root.astype(dtype)
    )


def errors(state):
    return [f.rule for f in k.check(state).findings if f.severity == "error"]


@pytest.mark.parametrize("steps", [FRESH, LAGGING])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("width", [256, 257, 400])
def test_a_faulty_root_fails_at_every_width(width, steps, fault):
    assert errors(with_root(width, steps, FAULTS[fault])) == ["wrong-inverse"]


@pytest.mark.parametrize("steps", [FRESH, LAGGING])
def test_a_sound_wide_root_needs_no_eigenvectors(steps, monkeypatch):
    monkeypatch.delattr(roots, "_objection")
    assert not errors(with_root(400, steps))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("steps", [FRESH, LAGGING])
def test_faults_near_the_limit_get_the_whole_test_s_verdict(steps, dtype, monkeypatch):
    states = [
        with_root(257, steps, lambda x, size=size: np.r_[x[:-1], x[-1] * (1 - size)], dtype)
        for size in np.geomspace(1e-4, 0.5, 12)
    ]
    quick = [errors(state) for state in states]
    monkeypatch.setattr(wide_roots, "is_cleared", lambda *_: False)
    assert quick == [errors(state) for state in states]


@pytest.mark.parametrize("width", [256, 257])
def test_a_lagging_eigenvalue_beyond_the_first_few(width):
    factor, values, vectors = averages(width, LAGGING)
    assert (width > bases.NARROW) == (width == 257)
    wrong = values.copy()
    wrong[-60] = values[-9]
    for saved, expected in ((values, []), (wrong, ["wrong-eigenvalues"])):
        state = shampoo(
            LAGGING,
            factor_matrices=factor.astype("f4"),
            factor_matrices_eigenvectors=vectors.astype("f4"),
            factor_matrices_eigenvalues=saved.astype("f4"),
        )
        assert errors(state) == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [16, 257])
def test_an_inverse_whose_damping_is_not_recorded(width, dtype):
    def layer(factor, inverse):
        return {"A": factor.astype(dtype), "G": np.eye(2), "inverse_A": inverse.astype(dtype)}

    factor = gram(width)
    inverse = np.linalg.inv(factor + 1e-3 * np.eye(width))
    assert not errors(layer(factor, inverse))
    inverse[width // 2 :] = inverse[:, width // 2 :] = 0
    assert errors(layer(factor, inverse)) == ["wrong-inverse"]
    singular = gram(width, samples=5)
    assert not errors(layer(singular, np.linalg.pinv(singular, 1e-9, hermitian=True)))
