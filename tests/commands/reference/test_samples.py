"""conv-stat, grouped, bn-stats and factors."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import DATA, load_h5, noise, relative, save

LAYERS = "conv1", "conv2", "fc1", "fc2"
GEOMETRIES = DATA / "conv_geometries.h5"


def batch(layer):
    return DATA / f"batch/{layer}_patches.npy", DATA / f"batch/{layer}_grads.npy"


@pytest.mark.parametrize("layer", LAYERS)
def test_conv_stat_times_locations_is_autograds_gradient(kfac, layer):
    assert kfac("conv-stat -o s.npy", *batch(layer)).code == 0
    gradient = np.load(DATA / f"batch/{layer}_mean_loss_weight_grad.npy")[:, :-1]
    assert relative(np.load("s.npy") * np.load(batch(layer)[0]).shape[1], gradient) < 1e-5


@pytest.mark.parametrize("name", ["plain", "strided", "dilated", "grouped", "depthwise"])
def test_raw_activations_match_pytorch(kfac, name):
    with h5py.File(GEOMETRIES) as file:
        group = file[name]
        flags = [f"--{key}={'x'.join(map(str, np.ravel(v)))}" for key, v in group.attrs.items()]
        expected = {key: group[key][()] for key in ("statistic", "A", "G")}
    sources = f"{GEOMETRIES}:{name}/input", f"{GEOMETRIES}:{name}/grad_output"
    kfac("grouped --layout weight -o out.h5:statistic", *sources, *flags)
    kfac("factors -o out.h5", *sources, *flags)
    for key, values in load_h5("out.h5").items():
        assert values.shape == expected[key].shape
        assert relative(values, expected.pop(key)) < 1e-6
    assert not expected


@pytest.mark.parametrize(
    ("normalize", "dump"),
    [("examples", "curvlinops/kfac_onebatch.pt"), ("samples", "kronfluence/factors_onebatch")],
)
def test_factors_match_the_libraries(kfac, normalize, dump):
    for layer in LAYERS:
        kfac(f"factors --bias --normalize {normalize} -o f.h5:{layer}", *batch(layer))
    result = kfac("compare f.h5 --rtol 1e-4 --json", DATA / dump)
    assert (result.code, len(result.rows)) == (0, 8)


def test_factors_state_their_scale(kfac):
    save(a=np.ones((4, 5, 2)), g=np.ones((4, 5, 3)))
    text = kfac("factors a.npy g.npy --normalize examples").out
    assert "N = 4 examples, T = 5" in text
    assert "sum(a a^T) / 20, G = sum(g g^T) / 4" in text
    rows = kfac("factors a.npy g.npy --normalize none --grad-scale 2 --json").named
    assert (rows["A"]["trace"], rows["G"]["trace"]) == (40, 240)


def test_globs_join_batches_of_unequal_size(kfac):
    a, g = noise(9, 5, 4), noise(9, 5, 3, seed=1)
    for i, part in ((1, slice(0, 2)), (2, slice(2, 3)), (10, slice(3, 9))):
        save(**{f"acts_{i}": a[part], f"grads_{i}": g[part]})
    kfac("factors acts_*.npy grads_*.npy --normalize examples -o f.npz")
    assert_allclose(np.load("f.npz")["G"], np.einsum("nti,ntj->ij", g, g) / 9)
    kfac("bn-stats acts_*.npy --channel-axis 2 -o b.npy")
    assert_allclose(np.load("b.npy"), [a.mean((0, 1)), a.var((0, 1))])

    save(acts_3=a)
    assert kfac("factors acts_*.npy grads_*.npy").refused("acts_3.npy has no partner")
    save(grads_4=g)
    assert kfac("factors acts_*.npy grads_*.npy").refused("acts_3.npy, grads_4.npy")


@pytest.mark.parametrize(
    ("columns", "kernel", "reading"),
    [(18, "3", (2, False)), (19, "3x3", (2, True)), (6, "3x2", (1, False)), (5, "1", (None, None))],
)
def test_the_kernel_reads_the_columns(kfac, columns, kernel, reading):
    save(a=noise(4, columns), g=noise(4, 2))
    row = kfac("conv-stat a.npy g.npy --json --kernel", kernel).row
    assert (row["in_channels"], row["bias"]) == reading


@pytest.mark.parametrize(
    ("a", "g", "line", "words"),
    [
        ((8, 2), (4, 2), "conv-stat", ["a.npy has 8 samples but g.npy has 4"]),
        ((0, 2), (0, 2), "conv-stat", ["no samples"]),
        ((8,), (8, 2), "conv-stat", ["a.npy", "2-D"]),
        ((8, 1), (8, 2), "conv-stat --kernel 3", ["1 columns", "--kernel"]),
        ((8, 10), (8, 2), "conv-stat --kernel 3 --bias", ["already", "--bias"]),
        ((2, 3, 3), (2, 3, 3), "conv-stat", ["--channel-axis"]),
        ((2, 3, 1), (2, 3, 1), "conv-stat", ["--channel-axis"]),
        ((2, 4, 3), (4, 2, 3), "conv-stat", ["2 examples"]),
        ((2, 3, 8, 8), (2, 4, 8, 8), "conv-stat", ["--kernel"]),
        (
            (2, 3, 8, 8),
            (2, 4, 4, 4),
            "factors --kernel 3",
            ["6x6", "4x4", "--stride 2 --padding 1"],
        ),
        ((2, 8, 8, 3), (2, 6, 6, 4), "factors --kernel 3", ["--channel-axis -1"]),
        ((2, 3, 2, 2), (2, 4, 1, 1), "factors --kernel 5", ["0x0"]),
        ((2, 2, 8, 8), (2, 3, 6, 6), "grouped --kernel 3 --groups 3", ["2 input channels"]),
        ((8, 4), (8, 3), "grouped --groups 2", ["g.npy", "--groups"]),
        ((8, 4), (8, 3), "factors --normalize examples", ["example axis"]),
        ((8, 4), (8, 3), "factors --grad-scale nan", ["--grad-scale"]),
        ((8, 4), (8, 3), "conv-stat --stride 0", ["--stride"]),
    ],
)
def test_unsuitable_samples_are_refused(kfac, a, g, line, words):
    save(a=noise(*a), g=noise(*g))
    assert kfac(line, "a.npy", "g.npy").refused(*words)


@pytest.mark.parametrize("line", ["conv-stat a.npy g.npy", "factors g.npy a.npy", "bn-stats a.npy"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_sample_is_named(kfac, line, bad):
    a = noise(9, 4)
    a[5, 2] = a[7, 0] = bad
    save(a=a, g=np.zeros((9, 1)))
    assert kfac(line).refused("a.npy", "[5, 2]")


def test_bn_stats_axes_and_files(kfac):
    x = noise(3, 4, 5, 6)
    save(x=x, ambiguous=x[0])
    rows = kfac("bn-stats x.npy --eps 0.5 -o s.h5:bn --json").rows
    assert_allclose([row["var"] for row in rows], x.var((0, 2, 3)) + 0.5)
    assert_allclose(load_h5("s.h5")["bn/mean"], x.mean((0, 2, 3)))
    assert kfac("bn-stats ambiguous.npy").refused("--channel-axis")
    assert kfac("bn-stats x.npy --eps -1").refused("--eps")
