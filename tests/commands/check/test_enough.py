"""The damping that `--max-condition` advises, in `check` and in `condition`."""

import numpy as np
import pytest

import kfac_cli
from tests.support import DATA

LIMIT = 50.0
MANNERS = [
    {"damping_mode": "factor"},
    {"damping_mode": "pi"},
    {"damping_mode": "exact"},
    {"curvature": "ekfac"},
]


def layer(seed, dtype):
    """Return factors of widely spread eigenvalues, of which A is singular for an odd `seed`."""
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((40, 6)) * np.logspace(0, -3, 6) * 10.0 ** rng.integers(-3, 4)
    grads = rng.standard_normal((40, 4)) * np.logspace(0, -2, 4) * 10.0 ** rng.integers(-3, 4)
    if seed % 2:
        inputs[:, 2] = 0
    return kfac_cli.factors(inputs, grads, ekfac=True, dtype=dtype)


def above_limit(command, source, **keywords):
    if command == "condition":
        keywords["layers"] = True
    result = getattr(kfac_cli, command)(source, max_condition=LIMIT, **keywords)
    return [finding for finding in result.findings if finding.rule == "max-condition"], result


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [None, "damping", "relative_damping"])
@pytest.mark.parametrize("manner", MANNERS, ids=lambda manner: next(iter(manner.values())))
@pytest.mark.parametrize("command", ["check", "condition"])
def test_the_advised_damping_meets_the_limit_and_half_does_not(command, manner, kind, seed):
    source = layer(seed, "float32" if seed < 2 else "float64")
    given = {kind: 1e-20} if kind else {}
    findings, result = above_limit(command, source, **manner, **given)
    kind = kind or "damping"
    amount = max(getattr(finding, kind) for finding in findings)
    assert f"{kind}={amount:g}" in " ".join(str(result).split())
    if kind == "damping":
        assert all(finding.relative_damping is None for finding in findings)

    assert above_limit(command, source, **manner, **{kind: amount})[1].passed
    assert above_limit(command, source, **manner, **{kind: amount / 2})[0]
    absolute = max(finding.damping for finding in findings)
    assert above_limit(command, source, **manner, damping=absolute)[1].passed


@pytest.mark.parametrize("command", ["check", "condition --layers"])
@pytest.mark.parametrize("dump", ["kfac-pytorch/kfac_step400.pt", "kronfluence/factors_onebatch"])
def test_one_damping_mends_a_librarys_dump(kfac, command, dump):
    line = f"{command} {DATA / dump} --max-condition 20"
    amount = max(
        finding["damping"]
        for finding in kfac(f"{line} --damping 1e-9 --json").json["findings"]
        if finding["rule"] == "max-condition"
    )
    assert f"With --damping {amount:g}," in kfac(f"{line} --damping 1e-9").out
    assert kfac(f"{line} --damping {amount}").code == 0
    assert kfac(f"{line} --damping {amount / 2}").code == 1


@pytest.mark.parametrize("command", [kfac_cli.check, kfac_cli.condition])
def test_the_value_is_that_of_the_formula(command):
    # (91 + L) / (1 + L) = 10 at L = 9, which is 0.196 of the mean eigenvalue.
    (finding,) = command(np.diag([1.0, 91.0]), max_condition=10, relative_damping=0).findings
    assert (finding.damping, finding.relative_damping) == (9.1, 0.2)


@pytest.mark.parametrize(
    ("matrix", "keywords"),
    [
        (np.diag([1.0, 2.0]), {"max_condition": 1}),
        (np.array([[1.0, 50.0], [0.0, 1.0]]), {"max_condition": 10}),
        (np.zeros((2, 2)), {"max_condition": 10, "relative_damping": 0.1}),
    ],
    ids=["a limit of 1", "not symmetric", "nothing to take a share of"],
)
def test_no_damping_is_advised_where_none_is_known_to_work(matrix, keywords):
    result = kfac_cli.condition(matrix, **keywords)
    (finding,) = result.findings
    assert finding.relative_damping is None
    assert "meet" not in finding.message + str(result)
