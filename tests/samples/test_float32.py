"""Float32 products, held against float64 on data that is made to defeat them."""

from collections import Counter

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from threadpoolctl import threadpool_info, threadpool_limits

from kfac_cli.numerics import probes
from kfac_cli.runtime import local
from kfac_cli.samples import float32, lags, products
from tests.support import relative

SAMPLES = 20_000
IMAGES = 36, 16, 64, 64
FACTORS = "factors a.npy g.npy --kernel 3 --padding 1 -o out.npz --force"
EPS = float(np.finfo(np.float32).eps)


@pytest.fixture(autouse=True)
def small_inputs_suit(monkeypatch):
    monkeypatch.setattr(float32, "LEAST_WORK", 0)
    monkeypatch.setattr(float32, "LEAST_FEATURES", 16)
    monkeypatch.setattr(lags, "BLOCK", 2**18)


@pytest.fixture
def blocks(monkeypatch):
    """Counts the blocks that are multiplied in each type."""
    seen = []

    def watch(module, name, dtype_of):
        original = getattr(module, name)

        def watched(*arguments, **keywords):
            seen.append(dtype_of(*arguments))
            return original(*arguments, **keywords)

        monkeypatch.setattr(module, name, watched)

    def lag_type(images, geometry, dtype, *_):
        # The mixtures that measure the error are float64 themselves.
        return np.dtype(dtype).name if images.dtype == np.float32 else "mixtures"

    watch(float32, "cross_sums", lambda *_: "float32")
    watch(products, "cross_sums", lambda *_: "float64")
    watch(lags, "lag_sums", lag_type)
    return lambda: Counter(seen)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def save(a, g):
    np.save("a.npy", a)
    np.save("g.npy", g)


def changed(values, place, new):
    values = values.copy()
    values[place] = new
    return values


def cross_error(kfac, a, g):
    save(a, g)
    assert kfac("conv-stat a.npy g.npy -o out.npy --force").code == 0
    return relative(np.load("out.npy"), np.float64(g).T @ np.float64(a) / len(a))


HOSTILE_SAMPLES = {
    "large means": lambda a, g: (a + 1000, g + 1000),
    "a large mean that cancels": lambda a, g: (a + 1000, g - g.mean(axis=0)),
    "halves that cancel": lambda a, g: (np.vstack([a, a]), np.vstack([g, -1.001 * g])),
    "constants": lambda a, g: (np.full_like(a, 0.1), np.full_like(g, 0.7)),
    "one row repeated": lambda a, g: (0 * a + a[0], 0 * g + g[0]),
    "a few values": lambda a, g: (0.1 * np.sign(a) + 0.2, 0.3 * (g > 0).astype(g.dtype)),
    "overflow": lambda a, g: (a * 1e19, g * 1e20),
    "underflow": lambda a, g: (changed(a * 1e-18, np.s_[::200], 0), g * 3e-18),
    "an outlying feature": lambda a, g: (changed(a, np.s_[:, 5], 1e5 + 0.1), 0 * g + 0.3),
    "an outlying sample": lambda a, g: (changed(abs(a), 0, 3e7), changed(abs(g), 0, 1)),
    "swamped terms": lambda a, g: (changed(abs(a) * 4e-8, np.s_[::128], 1), 0 * g + 1),
    "float16": lambda a, g: (np.float16(a * 1e4), np.float16(g * 1e4)),
}


@pytest.mark.parametrize("case", HOSTILE_SAMPLES)
def test_the_statistic_keeps_its_bound(kfac, blocks, case):
    a, g = HOSTILE_SAMPLES[case](normal(SAMPLES, 100), normal(SAMPLES, 40))
    assert cross_error(kfac, a, g) < 5e-7
    assert blocks()["float32"]


def test_constants_break_the_bound_without_the_guard(kfac, monkeypatch):
    monkeypatch.setattr(probes, "is_within", lambda *_: True)
    a, g = HOSTILE_SAMPLES["constants"](normal(SAMPLES, 100), normal(SAMPLES, 40))
    assert cross_error(kfac, a, g) > 5e-7


def test_ordinary_samples_stay_in_float32(kfac, blocks):
    assert cross_error(kfac, np.maximum(normal(SAMPLES, 100), 0), normal(SAMPLES, 40)) < 3e-7
    assert set(blocks()) == {"float32"}


def test_only_the_block_that_overflows_is_done_again(kfac, blocks):
    a = changed(np.maximum(normal(SAMPLES, 100), 0), 9000, 1e20)
    assert cross_error(kfac, a, changed(normal(SAMPLES, 40), 9000, 1e20)) < 5e-7
    assert blocks()["float64"] == 1


def test_products_that_underflow_are_not_taken_for_zeros(kfac):
    save(normal(SAMPLES, 100) * 1e-25, normal(SAMPLES, 40) * 1e-25)
    assert kfac("conv-stat a.npy g.npy").refused("float32")


def test_groups_a_bias_and_a_mask(kfac, blocks):
    a, g = np.maximum(normal(SAMPLES, 100), 0), normal(SAMPLES, 40)
    real = np.arange(SAMPLES) > 8000
    save(changed(a, 0, np.nan), g)
    np.save("mask.npy", real)
    line = "grouped a.npy g.npy --groups 2 --bias --mask mask.npy --layout weight -o out.npy"
    assert kfac(line).code == 0
    expected = []
    for inputs, grads in zip(np.hsplit(a[real], 2), np.hsplit(g[real], 2), strict=True):
        expected.append(np.float64(grads).T @ np.c_[inputs, np.ones(len(inputs))] / len(inputs))
    assert relative(np.load("out.npy"), np.vstack(expected)) < 5e-7
    assert set(blocks()) == {"float32"}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_inf_are_refused(kfac, bad):
    # Even where every gradient that meets it is zero.
    save(changed(normal(SAMPLES, 100), (9000, 7), bad), changed(normal(SAMPLES, 40), 9000, 0))
    assert kfac("conv-stat a.npy g.npy").refused("a.npy", "9000")
    save(changed(normal(*IMAGES), (20, 3, 0, 0), bad), normal(*IMAGES)[:, :2])
    assert kfac(FACTORS).refused("a.npy", "20")


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [("f8", ""), ("f8", "--dtype float32"), ("i4", ""), ("f4", "--dtype float64")],
)
def test_a_wider_input_or_result_keeps_float64(kfac, blocks, dtype, flags):
    save(normal(SAMPLES, 100).astype(dtype), normal(SAMPLES, 40))
    assert kfac(f"conv-stat a.npy g.npy {flags}").code == 0
    save(normal(*IMAGES).astype(dtype), normal(*IMAGES)[:, :2])
    assert kfac(f"{FACTORS} {flags}").code == 0
    assert "float32" not in blocks()


def test_a_small_input_keeps_float64(kfac, blocks, monkeypatch):
    monkeypatch.setattr(float32, "LEAST_WORK", SAMPLES * 100 * 40 + 1)
    assert cross_error(kfac, normal(SAMPLES, 100), normal(SAMPLES, 40)) < EPS / 2
    assert set(blocks()) == {"float64"}


def patch_factor(images, bias):
    """A of a 3x3 layer with padding 1, from its patches in float64."""
    total = 0
    for image in np.float64(images):
        windows = sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
        patches = windows.transpose(0, 3, 4, 1, 2).reshape(9 * len(image), -1)
        if bias:
            patches = np.vstack([patches, np.ones(patches.shape[1])])
        total += patches @ patches.T / patches.shape[1]
    return total / len(images)


def assert_sound_factor(kfac, images, bias=False):
    save(images, normal(*IMAGES)[:, :2])
    assert kfac(f"{FACTORS} --bias" if bias else FACTORS).code == 0
    actual, expected = np.load("out.npz")["A"], patch_factor(images, bias)
    assert relative(actual, expected) < 1e-7
    assert np.array_equal(actual, actual.T)
    live = expected.diagonal() > 0
    assert not actual[~live].any()
    # With the features on one scale, no eigenvalue moves by as much as the noise floor.
    sizes = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))[np.ix_(live, live)]
    moved = np.linalg.norm((actual - expected)[np.ix_(live, live)] / sizes, 2)
    assert moved < 8 * EPS * np.linalg.norm(expected[np.ix_(live, live)] / sizes)


HOSTILE_IMAGES = {
    "a large mean": lambda x: x + 1000,
    "constants": lambda x: np.full_like(x, 0.1),
    "flat images": lambda x: 0 * x + x[:, :, :1, :1],
    "a background": lambda x: changed(x, np.s_[:, :, :40], 0.4242),
    "a few values": lambda x: 0.1 * np.sign(x),
    "overflow": lambda x: x * 1e19,
    "underflow": lambda x: x * 6e-19,
    "an outlying channel": lambda x: changed(x, np.s_[:, 3], 1e4 * x[:, 3]),
    "constants that it hides": lambda x: changed(0 * x + 0.1, np.s_[:, 3], 1e4 * x[:, 3]),
    "copied and dead channels": lambda x: changed(x[:, [0, 1] * 8], np.s_[:, 5], 0),
}


@pytest.mark.parametrize("case", HOSTILE_IMAGES)
def test_a_factor_keeps_its_bounds(kfac, blocks, case):
    assert_sound_factor(kfac, HOSTILE_IMAGES[case](normal(*IMAGES)))
    assert blocks()["float32"]


def test_ordinary_images_stay_in_float32(kfac, blocks):
    assert_sound_factor(kfac, np.maximum(normal(*IMAGES), 0), bias=True)
    assert set(blocks()) == {"float32", "mixtures"}


def test_half_images(kfac):
    assert_sound_factor(kfac, np.float16(1e4 * normal(*IMAGES)))


def test_threads_and_a_cluster_give_the_same_bits(kfac, cluster):
    save(np.maximum(normal(*IMAGES), 0), normal(*IMAGES))
    for line in (FACTORS, FACTORS.replace("factors", "conv-stat")):
        results = []
        for where in ("--jobs 1", "--jobs 3", f"--scheduler {cluster.scheduler_address}"):
            with threadpool_limits(2):
                assert kfac(f"{line} {where}").code == 0
            with np.load("out.npz") as saved:
                results.append([values.tobytes() for values in saved.values()])
        assert results[0] == results[1] == results[2]


def test_blas_is_held_until_the_last_task_ends():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def after_another_has_ended():
        local.with_one_blas_thread(threads)
        return threads()

    with threadpool_limits(2):
        assert local.with_one_blas_thread(after_another_has_ended) == {1}
        assert threads() == {2}
