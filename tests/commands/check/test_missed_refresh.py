"""A parameter with no gradient misses a refresh, while the counter goes on."""

import numpy as np
import pytest

import kfac_cli
from tests.support import gradients, shampoo

BETA = 0.9
PERIOD = 5
WIDTHS = 12, 9


def expert(steps, idle, mode, seed=1):
    """Distributed Shampoo's state for a weight that has no gradient on the steps `idle`."""
    factors = [np.zeros((n, n)) for n in WIDTHS]
    pairs = [(np.ones(n), np.eye(n)) for n in WIDTHS]
    for t, g in enumerate(gradients(steps, seed, shrink=0.9), 1):
        if t in idle:
            continue
        factors = [BETA * m + (1 - BETA) * x @ x.T for m, x in zip(factors, (g, g.T), strict=True)]
        if t % PERIOD == 0:
            pairs = [np.linalg.eigh(m / (1 - BETA**t) + 1e-6 * np.eye(len(m))) for m in factors]
    arrays = {"factor_matrices": factors}
    if mode == "roots":
        arrays["inv_factor_matrices"] = [(q * w**-0.25) @ q.T for w, q in pairs]
    else:
        arrays["factor_matrices_eigenvectors"] = [q for _, q in pairs]
        arrays["factor_matrices_eigenvalues"] = [w for w, _ in pairs]
    arrays = {key: [np.float32(m) for m in matrices] for key, matrices in arrays.items()}
    return {"step": steps, "block_0": {"shampoo": arrays}}


def errors(*states):
    saved = shampoo(1)
    saved["state"] = dict(enumerate(states))
    saved["param_groups"][0]["params"] = list(range(len(states)))
    findings = kfac_cli.check(saved).findings
    return {finding.name.split("/")[1] for finding in findings if finding.severity == "error"}


@pytest.mark.parametrize("mode", ["roots", "eigenpairs"])
@pytest.mark.parametrize(
    ("steps", "idle"),
    [(20, {20}), (22, {20}), (20, {10, 15, 20}), (5, {5}), (10, {5, 10}), (10, range(6, 11))],
)
def test_it_is_no_error_unless_every_parameter_missed_it(steps, idle, mode):
    missed = expert(steps, idle, mode)
    assert errors(expert(steps, set(), mode, seed=2), missed) == set()
    assert errors(missed) == {"0"}
    assert errors(missed, expert(steps, idle, mode)) == {"0", "1"}


@pytest.mark.parametrize("mode", ["roots", "eigenpairs"])
def test_one_old_axis_beside_a_fresh_one_is_an_error(mode):
    mixed = expert(20, set(), mode)
    for key, old in expert(15, set(), mode)["block_0"]["shampoo"].items():
        if key != "factor_matrices":
            mixed["block_0"]["shampoo"][key][0] = old[0]
    assert errors(expert(20, set(), mode, seed=2), mixed) == {"1"}


def test_roots_that_are_too_small_for_any_age_are_an_error():
    missed = expert(20, {20}, "roots")
    for root in missed["block_0"]["shampoo"]["inv_factor_matrices"]:
        root /= 4
    assert errors(expert(20, set(), "roots", seed=2), missed) == {"1"}
