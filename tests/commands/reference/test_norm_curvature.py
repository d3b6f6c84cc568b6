"""`bn-stats --grads`, and what the diagnoses make of the stack F."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kfac_cli
from tests.support import load_h5, save

rng = np.random.default_rng(0)
INPUTS = 5 + rng.standard_normal((12, 4, 3, 2))
GRADS = rng.standard_normal(INPUTS.shape)


def by_loop(inputs, grads, eps):
    """Return F [C, 2, 2] for arrays [N, C, ...], an example and a channel at a time."""
    examples, channels = inputs.shape[:2]
    curvature = np.zeros((channels, 2, 2))
    for c in range(channels):
        xhat = (inputs[:, c] - inputs[:, c].mean()) / np.sqrt(inputs[:, c].var() + eps)
        for n in range(examples):
            gradient = [np.sum(grads[n, c] * xhat[n]), np.sum(grads[n, c])]
            curvature[c] += np.outer(gradient, gradient) / examples
    return curvature


@pytest.mark.parametrize("part", [np.s_[:], np.s_[:, :, 0, 0]], ids=["images", "rows"])
def test_rows_and_file_are_those_of_a_loop(kfac, part):
    save(x=INPUTS[part], g=GRADS[part])
    rows = kfac("bn-stats x.npy --grads g.npy --eps 0.1 --grad-scale 12 -o s.h5 --json").rows
    expected = by_loop(INPUTS[part], 12 * GRADS[part], 0.1)
    saved = load_h5("s.h5")
    assert saved.keys() == {"mean", "var", "F"}
    assert_allclose(saved["F"], expected)
    entries = [[row["scale_scale"], row["scale_shift"], row["shift_shift"]] for row in rows]
    assert_allclose(entries, expected[:, [0, 0, 1], [0, 1, 1]])
    printed = kfac("bn-stats x.npy --grads g.npy --grad-scale 12 --field shift_shift").out
    assert_allclose(np.array(printed.split(), float), expected[:, 1, 1])


def test_globs_and_channels_last(kfac):
    inputs, grads = np.moveaxis(INPUTS, 1, -1), np.moveaxis(GRADS, 1, -1)
    save(x0=inputs[:5], x1=inputs[5:], g0=grads[:5], g1=grads[5:])
    assert kfac("bn-stats x*.npy --grads g*.npy --channel-axis -1 -o s.h5").code == 0
    assert_allclose(load_h5("s.h5")["F"], by_loop(INPUTS, GRADS, 0))


def test_a_constant_channel_has_no_gradient_of_its_scale(kfac):
    inputs = INPUTS.copy()
    inputs[:, 2] = 7
    save(x=inputs, g=GRADS)
    result = kfac("bn-stats x.npy --grads g.npy -o s.h5")
    assert "1 channel with a variance of 0 (2)" in result.err
    assert_allclose(load_h5("s.h5")["F"], by_loop(inputs, GRADS, 1e-30))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--grads short.npy", "one shape"),
        ("--grads nan.npy", "nan.npy"),
        ("--grad-scale 2", "needs --grads"),
        ("--grads g.npy --grad-scale 0", "--grad-scale"),
        ("--grads g.npy -o s.npy", "holds one array"),
    ],
)
def test_refusals(kfac, options, words):
    save(x=INPUTS, g=GRADS, short=GRADS[1:], nan=GRADS * np.nan)
    assert kfac(f"bn-stats x.npy {options}").refused(words)


def healthy(width):
    """Return a model's F [4, width, width], of which one channel is dead and one of rank 1."""
    grads = GRADS.copy()
    grads[:, 1] = 0
    grads[1:, 2] = 0
    curvature = by_loop(INPUTS, grads, 1e-5)[:, :width, :width]
    return {"norm": {"F": curvature.astype(np.float32), "var": np.ones(4)}}


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(
    "damping",
    [{}, {"damping": 1e-3}, {"relative_damping": 0.1}, {"damping": 1e-3, "damping_mode": "pi"}],
)
def test_a_healthy_stack_has_no_error(width, damping):
    result = kfac_cli.check(healthy(width), **damping)
    assert result.passed
    members = [f"norm/F/{channel}" for channel in range(4)]
    assert [row["name"] for row in result.rows] == [*members, "norm/var"]


@pytest.mark.parametrize("width", [1, 2])
def test_a_sick_stack_is_named(width):
    source = healthy(width)
    source["norm"]["F"][3] *= -1
    errors = [x for x in kfac_cli.check(source).findings if x.severity == "error"]
    assert [(finding.rule, finding.name) for finding in errors] == [("indefinite", "norm/F/3")]
    assert not kfac_cli.compare(source, healthy(width))
    source["norm"]["F"][:] = 0
    assert [(x.rule, x.name) for x in kfac_cli.check(source).findings] == [("zero", "norm/F")]


@pytest.mark.parametrize("width", [1, 2])
def test_condition_has_a_row_for_each_channel(width):
    source = healthy(width)
    rows = kfac_cli.condition(source, damping=0.5).rows
    expected = np.linalg.cond(source["norm"]["F"].astype(float) + 0.5 * np.eye(width))
    assert_allclose([row["condition"] for row in rows], expected)


def test_a_channel_scale_of_another_name_is_no_factor():
    source = {"gamma": -np.ones((4, 1, 1)), "fc": {"A": np.eye(2), "G": np.eye(2)}}
    assert kfac_cli.check(source)
