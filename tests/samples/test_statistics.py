import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kfac_cli as k
from kfac_cli.model import arrays
from kfac_cli.samples import lags, products
from tests.support import loop_patches, noise


def random_geometry(rng, unit_stride=False):
    kernel, dilation = rng.integers(1, 5, 2), rng.integers(1, 3, 2)
    stride = np.ones(2, int) if unit_stride else rng.integers(1, 4, 2)
    reach = dilation * (kernel - 1) + 1
    image = reach * (2 if unit_stride else 1) + rng.integers(0, 5, 2)
    geometry = {"kernel": kernel, "stride": stride, "padding": rng.integers(0, 5, 2)}
    return geometry | {"dilation": dilation}, image


def loop_factors(patches, grads, groups, bias):
    a = patches.reshape(-1, groups, patches.shape[-1] // groups)
    g = np.moveaxis(grads, 1, -1).reshape(len(a), groups, -1)
    if bias:
        a = np.concatenate([a, np.ones((len(a), groups, 1))], axis=-1)
    return [np.einsum("ski,skj->kij", x, y) / len(a) for x, y in ((a, a), (g, g), (g, a))]


@pytest.mark.parametrize("seed", range(60))
def test_random_geometries_match_a_plain_loop(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(arrays, "BLOCK", int(rng.choice([1, 500, 2**19])))
    geometry, image = random_geometry(rng)
    groups, bias, last = int(rng.integers(1, 3)), bool(seed % 2), seed % 3 == 0
    x = rng.standard_normal((3, groups * rng.integers(1, 3), *image))
    patches = loop_patches(x, **geometry)
    grads = rng.standard_normal((3, 2 * groups, *patches.shape[1:3]))
    given = [np.moveaxis(v, 1, -1) if last else v for v in (x, grads)]
    options = {"bias": bias, "channel_axis": -1 if last else None}

    a, g, cross = loop_factors(patches, grads, groups, bias)
    ours = k.kronecker_factors(*given, **geometry, **options, groups=groups)
    assert_allclose(ours[0], a[0] if groups == 1 else a, atol=1e-12)
    assert_allclose(ours[1], g[0] if groups == 1 else g, atol=1e-12)
    if groups == 1:
        kernel = geometry.pop("kernel")
        assert_allclose(
            k.conv_kfac_update(*given, kernel, **geometry, **options), cross[0], atol=1e-12
        )


@pytest.mark.parametrize("seed", range(40))
def test_lag_products_match_a_plain_loop(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    geometry, image = random_geometry(rng, unit_stride=True)
    geometry["kernel"][0] += geometry["kernel"].prod() == 1
    monkeypatch.setattr(lags, "LEAST_CHANNELS", 1)
    monkeypatch.setattr(lags, "RUN", int(rng.choice([7, 768])))
    monkeypatch.setattr(lags, "BLOCK", int(rng.choice([1, 2**19])))
    monkeypatch.delattr(products, "factor_sums")
    x = rng.standard_normal((3, 3, image[0] + 4, image[1]))
    x[:, 1] = 0
    patches = loop_patches(x, **geometry)
    grads = rng.standard_normal((3, 2, *patches.shape[1:3]))

    ours = k.kronecker_factors(x, grads, **geometry, bias=True)[0]
    expected = loop_factors(patches, grads, 1, True)[0][0]
    assert_allclose(ours, expected, atol=1e-12)
    assert_array_equal(ours, ours.T)
    assert_array_equal(ours.any(axis=1), expected.any(axis=1))


@pytest.mark.parametrize("block", [1, 37, 1000])
def test_the_block_size_changes_no_result(block, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", block)
    monkeypatch.setattr(products, "CACHED", block // 3)
    a, g = noise(7, 50, 6) + 3, noise(7, 50, 4, seed=1)
    rows, grads = a.reshape(-1, 6), g.reshape(-1, 4)
    expected = grads.T @ rows / 350
    for pair in ((a, g), (a.mT, g.mT), (rows, g), (a.mT, grads), (rows, g.mT.reshape(7, 4, 5, 10))):
        assert_allclose(k.conv_kfac_update(*pair, None), expected, atol=1e-13)
    assert_allclose(k.batchnorm_statistics(a, channel_axis=-1), [rows.mean(0), rows.var(0)], 1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_one_group_equals_conv_stat(seed):
    a, g = noise(30, 8, seed=seed), noise(30, 6, seed=seed + 9)
    assert_array_equal(k.grouped_conv_kfac(a, g, 1), k.conv_kfac_update(a, g, 2))
    mask = np.kron(np.eye(2), np.ones((3, 4)))
    assert_allclose(k.grouped_conv_kfac(a, g, 2, "in-out"), (g.T @ a / 30 * mask).T)


@pytest.mark.parametrize(("mean", "dtype"), [(1e4, np.float32), (1e9, np.float64)])
def test_variance_survives_a_large_mean(mean, dtype):
    x = (noise(400_000, 3) + mean).astype(dtype)
    x[:, 2] = 0.1
    ours, centred = k.batchnorm_statistics(x, 0), x.astype(float) - [mean, mean, x[0, 2]]
    assert_allclose(ours[0], x.mean(axis=0, dtype=float), 1e-6)
    assert_allclose(ours[1], centred.var(axis=0), 1e-6)
